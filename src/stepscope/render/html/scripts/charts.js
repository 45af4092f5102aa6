// Stacked bars and curves.

charts.bars = (host, data) => () => {
  const plot = new Plot(host, 200);
  const y = plot.valueAxis(data.most_ms ?? highest(data.time_ms), "ms");
  const slot = (plot.right - plot.left) / data.labels.length;
  const width = Math.min(slot * 0.8, 72);
  const x = (index) => plot.left + (index + 0.5) * slot - width / 2;
  const parts = Object.entries(data.parts);
  data.time_ms.forEach((time, index) => {
    const bar = plot.add("g", { class: "bar", opacity: data.excluded[index] ? 0.35 : 1 });
    const known = parts.map(([part, values]) => [part, values[index]]).filter(([, ms]) => ms);
    let below = 0;
    for (const [part, ms] of known.length ? known : [["operator", time]]) {
      const height = y(0) - y(ms);
      shape(bar, "rect", { x: x(index), y: y((below += ms)), width, height, fill: `var(--${part})` });
    }
  });
  plot.slotAxis(data.labels.map((label) => (slot > 70 ? `${data.key} ${label}` : label)), slot);
  plot.inspect(data.labels.length, (at) => Math.floor((at - plot.left) / slot), (index) => ({
    box: [x(index), y(data.time_ms[index]), width, y(0) - y(data.time_ms[index])],
    title: `${data.key} ${data.labels[index]}: ${duration(data.time_ms[index])}`,
    rows: parts.filter(([, ms]) => ms[index]).map(([part, ms]) => [part, duration(ms[index]), part]),
  }));
};

charts.lines = (host, data) => () => {
  const plot = new Plot(host, data.height ?? 160);
  const y = plot.valueAxis(highest(data.lines.map((line) => highest(line.values))), data.unit);
  const [first, last] = [data.x[0], data.x.at(-1)];
  const x = (value) => plot.left + ((value - first) / (last - first || 1)) * (plot.right - plot.left);
  for (const value of ticks(first, last, (plot.right - plot.left) / 90, +(data.x_unit === "step"))) {
    plot.label(x(value), plot.bottom + 15, tickLabel(value, data.x_unit, last));
  }
  for (const { values, colour } of data.lines) {
    const moves = values.map((value, i) => {
      if (value === null) return "";
      const point = `${x(data.x[i]).toFixed(1)},${y(value).toFixed(1)}`;
      return i && values[i - 1] !== null ? `L${point}` : `M${point}h0`;
    });
    plot.add("path", { class: "line", d: moves.join(""), stroke: `var(--${colour})` });
  }
  const nearest = (at) =>
    firstWhere(data.x.length - 1, (i) => x((data.x[i] + data.x[i + 1]) / 2) >= at);
  plot.inspect(data.x.length, nearest, (index) => ({
    box: [x(data.x[index]), plot.top, 0, plot.bottom - plot.top],
    title: quantity(data.x[index], data.x_unit),
    rows: data.lines
      .filter((line) => line.values[index] !== null)
      .map((line) => [line.label, quantity(line.values[index], data.unit), line.colour]),
  }));
};
