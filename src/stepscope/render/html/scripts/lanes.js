// Paints the timeline's strips and lanes on a canvas. Times are nanoseconds.

const ROW = 17;
const FLAT_ROW = 5;
const PATH = 3;
const RULER = 22;
const BRIGHT = { compute: "#fff", communication: "#fff", copy: "#111", input: "#111" };

function runningSum(advances) {
  let sum = 0;
  return advances.map((advance) => (sum += advance));
}

/** A lane's events in rows, each in the first row that is free. */
function packRows(lane, withFrames) {
  const rows = [];
  runningSum(lane.advance).forEach((start, i) => {
    const kind = lane.kinds[lane.kind[i]];
    if (kind === "python" && !withFrames) return;
    const event = { start, end: start + lane.length[i], name: lane.name[i], kind };
    const free = rows.find((row) => row.at(-1).end <= start);
    if (free) free.push(event);
    else rows.push([event]);
  });
  return rows;
}

/** For each part of a band: the share of each of `count` equal columns that it covers. */
function coverage(band, from, to, count) {
  const cuts = (band.cuts ??= runningSum(band.advance));
  const column = (time) => ((time - from) / (to - from)) * count;
  const first = Math.max(firstWhere(cuts.length, (i) => cuts[i] > from) - 1, 0);
  return Object.entries(band.parts).map(([part, amounts]) => {
    const shares = new Float32Array(count);
    for (let i = first; i < amounts.length && cuts[i] < to; i++) {
      if (!amounts[i]) continue;
      const density = amounts[i] / (cuts[i + 1] - cuts[i]);
      const [left, right] = [Math.max(column(cuts[i]), 0), Math.min(column(cuts[i + 1]), count)];
      for (let x = Math.floor(left); x < right; x++) {
        shares[x] += density * (Math.min(right, x + 1) - Math.max(left, x));
      }
    }
    return [part, shares];
  });
}

/** Whether a part of a band has any time within an event. */
function touches(band, part, { start, end }) {
  const cuts = (band.cuts ??= runningSum(band.advance));
  const first = Math.max(firstWhere(cuts.length, (i) => cuts[i] > start) - 1, 0);
  return band.parts[part]
    ?.slice(
      first,
      firstWhere(cuts.length, (i) => cuts[i] >= end),
    )
    .some(Boolean);
}

/** A canvas cannot resolve the theme's colours itself. */
function themeColours() {
  const known = {};
  return (name) => {
    if (!known[name]) {
      const probe = document.body.appendChild(element("i", { style: `color: var(--${name})` }));
      known[name] = getComputedStyle(probe).color;
      probe.remove();
    }
    return known[name];
  };
}

class Painter {
  constructor(canvas, height, from, to) {
    const width = canvas.clientWidth;
    canvas.style.height = `${height}px`;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    this.pen.textBaseline = "middle";
    this.colour = themeColours();
    Object.assign(this, { from, to, height, right: width, left: width < 560 ? 64 : 112 });
    this.columns = Math.max(this.right - this.left, 1);
  }

  x(time) {
    return this.left + ((time - this.from) / (this.to - this.from)) * this.columns;
  }

  time(x) {
    return this.from + ((x - this.left) / this.columns) * (this.to - this.from);
  }

  box(x, y, width, height, colour, alpha = 1) {
    this.pen.globalAlpha = alpha;
    this.pen.fillStyle = this.colour(colour);
    this.pen.fillRect(x, y, width, height);
  }

  text(text, x, y, room, style, alpha = 1) {
    const width = this.pen.measureText(text).width;
    const fitting = Math.floor((text.length * room) / width) - 2;
    if (width > room && fitting < 2) return;
    this.pen.globalAlpha = alpha;
    this.pen.fillStyle = style;
    this.pen.fillText(width > room ? `${text.slice(0, fitting)}…` : text, x, y, room);
  }

  label(text, y, colour = "muted") {
    this.text(text, 4, y + ROW / 2, this.left - 10, this.colour(colour));
  }

  ruler() {
    for (const time of ticks(this.from, this.to, this.columns / 90, 1)) {
      const x = Math.round(this.x(time));
      this.box(x, 4, 1, this.height, "rule");
      const label = tickLabel(time / 1e6, "ms", this.to / 1e6);
      if (x + label.length * 7 < this.right) this.text(label, x + 4, 10, 120, this.colour("muted"));
    }
  }

  /** A box one device pixel wide: at a fractional zoom, any other width would show seams. */
  column(index, y, height, colour, alpha) {
    const x = Math.round(this.left * devicePixelRatio) + index;
    this.box(x / devicePixelRatio, y, 1 / devicePixelRatio, height, colour, alpha);
  }

  coverage(band) {
    return coverage(band, this.from, this.to, Math.round(this.columns * devicePixelRatio));
  }

  /** Each column is stacked by share, so that many short gaps add up to what they cost. */
  strip(band, y, height, litPart) {
    const filled = [];
    for (const [part, shares] of this.coverage(band)) {
      const alpha = litPart && litPart !== part ? 0.3 : 1;
      shares.forEach((share, x) => {
        if (!share) return;
        filled[x] = (filled[x] ?? 0) + share;
        this.column(x, y + height * (1 - filled[x]), height * share, part, alpha);
      });
    }
  }

  /** One part of a band, as strong as its share of each column. */
  shade(band, part, y, height, colour, alpha) {
    const [, shares] = this.coverage(band).find(([own]) => own === part) ?? [];
    shares?.forEach((share, x) => {
      if (share) this.column(x, y, height, colour, alpha * Math.min(share, 1));
    });
  }

  /** `lit` is null, or the set of events that stand out. */
  row({ events, y, height }, names, lit) {
    for (
      let i = firstWhere(events.length, (i) => events[i].end > this.from);
      i < events.length;
      i++
    ) {
      const event = events[i];
      if (event.start >= this.to) break;
      const x = Math.max(this.x(event.start), this.left);
      const width = Math.min(this.x(event.end), this.right) - x;
      const isLit = lit?.has(event);
      const isPlain = !(event.kind in BRIGHT);
      const alpha = lit && !isLit ? 0.45 : 1;
      const drawn = width > 4 ? width - 1 : Math.max(width, isLit ? 1.5 : 0.5);
      this.box(x, y, drawn, height - 1, isLit && isPlain ? "accent" : event.kind, alpha);
      if (width < 28 || height < ROW) continue;
      const ink =
        isLit && isPlain
          ? this.colour("card")
          : (alpha === 1 && BRIGHT[event.kind]) || this.colour("ink");
      this.text(names[event.name][0], x + 4, y + ROW / 2, width - 8, ink, alpha < 1 ? 0.6 : 1);
    }
  }
}
