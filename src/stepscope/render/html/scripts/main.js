// Brings the page to life.

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

all(".listing").forEach(setUpListing);
all(".tree").forEach(setUpTree);

const drawings = all("[data-chart]").map((host) => {
  const data = JSON.parse(host.querySelector("script").textContent);
  return { host, draw: charts[host.dataset.chart](host, data), width: 0 };
});

/** Draws the charts that have appeared or changed their width, or all that are visible. */
function redraw(everything) {
  for (const drawing of drawings) {
    const width = drawing.host.clientWidth;
    if (width && (everything || width !== drawing.width)) drawing.draw();
    drawing.width = width;
  }
}

for (const box of all(".switch")) {
  box.querySelector("select").onchange = ({ target }) => {
    all(".case", box).forEach((each, index) => (each.hidden = index !== target.selectedIndex));
    redraw();
  };
}

for (const section of all("section[data-name]")) {
  document
    .querySelector("nav")
    .append(element("a", { href: `#${section.id}` }, section.dataset.name));
}

function showEvidence(finding, section) {
  const { finding: index, cause } = finding.dataset;
  section
    .querySelector(".timeline")
    ?.timeline.showEvidence(+index, finding.querySelector(".message").textContent);
  const measure = all(".switch option", section).findLast((option) => option.value === cause);
  if (measure) {
    measure.selected = true;
    measure.parentNode.dispatchEvent(new Event("change"));
  }
}

// In a notebook's frame, following "#name" would load the notebook's own address.
document.addEventListener("click", (event) => {
  const finding = event.target.closest(".finding");
  const isSelecting = !getSelection().isCollapsed;
  const link = event.target.closest("a") ?? (isSelecting ? null : finding?.querySelector("a"));
  if (!link) return;
  event.preventDefault();
  const section = document.querySelector(link.getAttribute("href"));
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  if (finding) showEvidence(finding, section);
  section.scrollIntoView();
});

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => redraw(true);
document.getElementById("theme").onclick = () => {
  const { dataset } = document.documentElement;
  dataset.theme = (dataset.theme ? dataset.theme === "dark" : prefersDark.matches)
    ? "light"
    : "dark";
  redraw(true);
};

addEventListener("resize", () => redraw());
redraw();
redraw(); // the charts may have brought a scroll bar with them
document.documentElement.dataset.ready = Math.round(performance.now());
