// The frame of an SVG chart: its axes, and a cursor for the pointer and the arrow keys.

class Plot {
  constructor(host, height, margins = {}) {
    this.host = host;
    this.left = margins.left ?? 58;
    this.right = host.clientWidth - 10;
    this.top = 8;
    this.bottom = height - (margins.bottom ?? 22);
    host.querySelector("svg")?.remove();
    this.svg = shape(host, "svg", { width: host.clientWidth, height });
  }

  add(tag, attributes, text) {
    return shape(this.svg, tag, attributes, text);
  }

  label(x, y, text, anchor = "middle") {
    this.add("text", { x, y, "text-anchor": anchor }, text);
  }

  rule(y, text) {
    this.add("line", { class: "grid", x1: this.left, x2: this.right, y1: y, y2: y });
    this.label(this.left - 8, y + 4, text, "end");
  }

  /** Draws an axis from 0 to just above `most`, and returns its scale. */
  valueAxis(most, unit) {
    const end = most * 1.05 || 1;
    const y = (value) => this.bottom - (value / end) * (this.bottom - this.top);
    const values = ticks(0, end, 5);
    for (const value of values) this.rule(y(value), tickLabel(value, unit, values.at(-1)));
    return y;
  }

  /** Labels as many of the equal slots along the bottom as there is room for. */
  slotAxis(labels, width) {
    const every = Math.ceil((highest(labels.map((text) => `${text}`.length)) * 7 + 16) / width);
    for (let i = 0; i < labels.length; i += every) {
      this.label(this.left + (i + 0.5) * width, this.bottom + 15, labels[i]);
    }
  }

  /**
   * `find(x, y)` gives the index of the item at a point, and `describe(index)` its
   * {box: [x, y, width, height], title, rows}. The up and down keys move by `stride`.
   */
  inspect(count, find, describe, stride = 0) {
    const cursor = this.add("path", { class: "cursor" });
    let current = -1;
    const hide = () => {
      cursor.removeAttribute("d");
      hideTip();
    };
    const show = (index) => {
      if (!(index >= 0 && index < count)) return hide();
      const {
        box: [x, y, width, height],
        title,
        rows,
      } = describe((current = index));
      const origin = this.svg.getBoundingClientRect();
      cursor.setAttribute("d", `M${x},${y}h${width}v${height}h${-width}z`);
      showTip(origin.left + x + width, origin.top + y, title, rows);
    };
    this.host.onpointermove = (event) => {
      const origin = this.svg.getBoundingClientRect();
      show(find(event.clientX - origin.left, event.clientY - origin.top));
    };
    this.host.onpointerleave = this.host.onblur = hide;
    this.host.onkeydown = (event) => {
      const moves = {
        ArrowLeft: -1,
        ArrowRight: 1,
        ArrowUp: -stride,
        ArrowDown: stride,
        Home: -count,
        End: count,
      };
      if (event.key === "Escape") hide();
      if (!moves[event.key]) return;
      event.preventDefault();
      show(clamp(current + moves[event.key], 0, count - 1));
    };
  }
}
