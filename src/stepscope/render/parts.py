"""The breakdown's colours, the same in the terminal and on the page (Okabe and Ito's palette)."""

COLOURS = {
    "compute": "#009e73",
    "communication": "#0072b2",
    "copy": "#56b4e9",
    "input": "#e69f00",
    "host": "#d55e00",
    "other": "#999999",
}
