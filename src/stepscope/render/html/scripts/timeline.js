// The timeline: what is shown, and how pointer and keys change that.

const NARROWEST_NS = 200;

class Timeline {
  constructor(host, data) {
    this.data = data;
    this.canvas = host.querySelector("canvas");
    this.search = host.querySelector("[type=search]");
    this.banner = host.querySelector(".lit");
    this.control = Object.fromEntries(
      [...host.querySelectorAll("[name]")].map((node) => [node.name, node]),
    );
    this.lit = null;
    this.wireControls();
    this.wirePointer();
    this.select(0);
  }

  /** Shows the lanes of one rank in one step. The zoom stays while the step does. */
  select(viewIndex, rankNumber) {
    const view = this.data.views[viewIndex];
    if (view !== this.view) {
      this.view = view;
      this.length = highest([
        ...view.ranks.map((rank) => rank.end),
        this.data.length,
        NARROWEST_NS,
      ]);
      [this.from, this.to] = [0, this.length];
      this.control.rank.replaceChildren(
        ...view.ranks.map(({ rank }) => new Option(`rank ${rank}`, rank)),
      );
    }
    this.rank = view.ranks.find(({ rank }) => rank === rankNumber) ?? view.ranks[0];
    this.control.view.value = viewIndex;
    this.control.rank.value = this.rank.rank;
    this.control.frames.parentNode.hidden = !this.rank.lanes.some((lane) =>
      lane.kinds.includes("python"),
    );
    this.packed = this.rank.lanes
      .map((lane) => ({ lane, rows: packRows(lane, this.control.frames.checked) }))
      .filter(({ rows }) => rows.length);
    this.light(this.lit);
  }

  /** Until the reader zooms in, a row whose events are all too short for a name stays flat. */
  layOut() {
    let y = RULER;
    const place = (item, height, gap = 0) => {
      y += height + gap;
      return { ...item, y: y - height - gap, height };
    };
    const isTall = (events, depth) =>
      !depth ||
      this.to - this.from < this.length ||
      events.some(({ start, end }) => end - start > this.length / 40);
    this.strips = this.view.ranks.map((rank) =>
      place({ rank }, this.view.ranks.length > 2 ? ROW : 28, PATH + 4),
    );
    y += 8;
    this.lanes = this.packed.map(({ lane, rows }) => {
      const top = y;
      const placed = rows.map((events, depth) =>
        place({ events }, isTall(events, depth) ? ROW : FLAT_ROW),
      );
      return { lane, rows: placed, top, bottom: place({}, PATH, 8).y };
    });
    this.height = y;
  }

  /** `lit` is null, or {text, names, part, only_in_part}: what stands out, and why. */
  light(lit) {
    this.lit = lit;
    this.banner.hidden = !lit;
    const events = lit ? this.packed.flatMap(({ rows }) => rows.flat()) : [];
    const isInPart = (event) =>
      !lit.only_in_part || (this.rank.parts && touches(this.rank.parts, lit.part, event));
    this.matches = events.filter((event) => lit.names.has(event.name) && isInPart(event));
    this.matches.sort((a, b) => b.end - b.start - (a.end - a.start));
    this.visited = 0;
    this.control.next.hidden = !this.matches.length;
    const count = `${this.matches.length.toLocaleString("en-US")} event${this.matches.length === 1 ? "" : "s"} marked`;
    const marks = [
      (this.matches.length || !lit?.part) && count,
      lit?.part && `${lit.part} time shaded`,
    ];
    this.control.lit.value = lit
      ? `${lit.text} On rank ${this.rank.rank}: ${marks.filter(Boolean).join(", ")}.`
      : "";
    this.draw();
  }

  showEvidence(index, text) {
    const { view, rank, names, ...rest } = this.data.evidence[index];
    this.search.value = "";
    this.view = null;
    this.lit = { ...rest, text, names: new Set(names) };
    this.select(view, rank);
    if (names.length && !this.matches.length) {
      this.control.frames.checked = true;
      this.select(view, rank);
    }
  }

  find(query) {
    const wanted = query.trim().toLowerCase();
    const fits = (labels, number) =>
      labels.some((label) => label.toLowerCase().includes(wanted)) ? [number] : [];
    this.light(
      wanted ? { text: `“${query.trim()}”.`, names: new Set(this.data.names.flatMap(fits)) } : null,
    );
  }

  show(from, span) {
    span = clamp(span, NARROWEST_NS, this.length);
    this.from = clamp(from, 0, this.length - span);
    this.to = this.from + span;
    hideTip();
    this.draw();
  }

  zoom(factor, around = (this.from + this.to) / 2) {
    const span = clamp((this.to - this.from) * factor, NARROWEST_NS, this.length);
    this.show(around - ((around - this.from) * span) / (this.to - this.from), span);
  }

  pan(share) {
    this.show(this.from + (this.to - this.from) * share, this.to - this.from);
  }

  fit({ start, end }) {
    this.show(start - (end - start) / 4, (end - start) * 1.5);
  }

  draw(selection) {
    if (!this.canvas.clientWidth) return;
    this.layOut();
    const paint = (this.painter = new Painter(this.canvas, this.height, this.from, this.to));
    const part = this.lit?.part;
    const marked = this.matches.length ? new Set(this.matches) : null;
    const top = this.lanes[0]?.top ?? this.height;
    paint.ruler();
    for (const { rank, y, height } of this.strips) {
      const isChosen = rank === this.rank && this.strips.length > 1;
      if (isChosen) paint.box(0, y, paint.left - 4, height, "range");
      paint.label(
        `rank ${rank.rank}`,
        y + (height - ROW) / 2,
        rank === this.rank ? "ink" : "muted",
      );
      if (rank.parts) paint.strip(rank.parts, y, height, part);
      else
        paint.text(
          "no breakdown: the device's work is not in the file",
          paint.left + 4,
          y + height / 2,
          paint.columns,
          paint.colour("muted"),
        );
      if (this.strips.length > 1) paint.shade(rank.path, "path", y + height + 1, PATH, "ink", 1);
    }
    if (part && this.rank.parts)
      paint.shade(this.rank.parts, part, top - 4, this.height - top, part, 0.16);
    for (const { lane, rows, top, bottom } of this.lanes) {
      paint.box(0, top - 4, paint.right, 1, "rule");
      paint.label(lane.label, top);
      rows.forEach((row) => paint.row(row, this.data.names, marked));
      paint.shade(lane.path, "path", bottom, PATH, "ink", 1);
    }
    if (selection)
      paint.box(selection[0], 0, selection[1] - selection[0], this.height, "accent", 0.2);
    const whole = this.to - this.from < this.length ? ` of ${duration(this.length / 1e6)}` : "";
    this.control.range.value = `${duration((this.to - this.from) / 1e6)}${whole} in view`;
  }

  stripAt(y) {
    return this.strips.find((strip) => y >= strip.y && y < strip.y + strip.height + PATH + 4);
  }

  eventAt(x, y) {
    const row = this.lanes
      .flatMap(({ rows }) => rows)
      .find((row) => y >= row.y && y < row.y + row.height)?.events;
    if (!row || x < this.painter.left) return null;
    const near = (slack) => {
      const event = row[firstWhere(row.length, (i) => row[i].end >= this.painter.time(x - slack))];
      return event?.start <= this.painter.time(x + slack) ? event : null;
    };
    return near(0) ?? near(2);
  }

  describe({ offsetX: x, offsetY: y, clientX, clientY }) {
    const [event, rank] = [this.eventAt(x, y), this.stripAt(y)?.rank];
    if (event) {
      const [short, full] = this.data.names[event.name];
      const times = [
        [event.kind, duration((event.end - event.start) / 1e6), event.kind],
        ["starts at", duration(event.start / 1e6)],
      ];
      showTip(clientX, clientY, short, full ? [...times, [full]] : times);
    } else if (rank?.parts) {
      const shares = coverage(rank.parts, this.from, this.to, 1).filter(([, [share]]) => share);
      const rows = shares.map(([part, [share]]) => [
        part,
        duration((share * (this.to - this.from)) / 1e6),
        part,
      ]);
      showTip(clientX, clientY, `rank ${rank.rank}, in view`, rows);
    } else hideTip();
  }

  wireControls() {
    const { control } = this;
    control.view.onchange =
      control.rank.onchange =
      control.frames.onchange =
        () => this.select(+control.view.value, +control.rank.value);
    control.in.onclick = () => this.zoom(0.5);
    control.out.onclick = () => this.zoom(2);
    control.reset.onclick = () => this.show(0, this.length);
    control.next.onclick = () => this.fit(this.matches[this.visited++ % this.matches.length]);
    control.clear.onclick = () => this.find((this.search.value = ""));
    this.search.oninput = () => this.find(this.search.value);
    this.search.onkeydown = ({ key }) =>
      key === "Enter" && this.matches.length && control.next.click();
    const [closer, farther] = [control.in.onclick, control.out.onclick];
    const [left, right] = [() => this.pan(-0.2), () => this.pan(0.2)];
    const keys = {
      "+": closer,
      "=": closer,
      w: closer,
      "-": farther,
      s: farther,
      0: control.reset.onclick,
      ArrowLeft: left,
      a: left,
      ArrowRight: right,
      d: right,
      Escape: control.clear.onclick,
    };
    this.canvas.onkeydown = (event) => {
      if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      keys[event.key]();
    };
  }

  wirePointer() {
    const { canvas } = this;
    let pressed = null;
    const selection = (x) => [
      Math.max(Math.min(pressed, x), this.painter.left),
      Math.max(pressed, x),
    ];
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      pressed = event.offsetX;
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (pressed === null) return this.describe(event);
      if (!event.shiftKey) return this.draw(selection(event.offsetX));
      this.pan((pressed - event.offsetX) / this.painter.columns);
      pressed = event.offsetX;
    };
    canvas.onpointerup = (event) => {
      if (pressed === null) return;
      const [left, right] = selection(event.offsetX);
      const strip = !event.shiftKey && this.stripAt(event.offsetY);
      pressed = null;
      if (right - left > 4)
        this.show(this.painter.time(left), this.painter.time(right) - this.painter.time(left));
      else if (strip) this.select(+this.control.view.value, strip.rank.rank);
      else this.draw();
    };
    canvas.onpointercancel = () => (pressed = null);
    canvas.onpointerleave = hideTip;
    canvas.ondblclick = ({ offsetX, offsetY }) =>
      this.fit(this.eventAt(offsetX, offsetY) ?? { start: 0, end: this.length });
    // A plain wheel is left to scroll the page.
    canvas.onwheel = (event) => {
      if (event.ctrlKey || event.metaKey)
        this.zoom(2 ** clamp(event.deltaY / 100, -1, 1), this.painter.time(event.offsetX));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY))
        this.pan(event.deltaX / this.painter.columns);
      else return;
      event.preventDefault();
    };
  }
}

charts.timeline = (host, data) => {
  host.timeline = new Timeline(host, data);
  return () => host.timeline.draw();
};
