// About `count` round numbers between `low` and `high`.
function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least) || 1, power = 10 ** Math.floor(Math.log10(rough));
  const stride = power * [1, 2, 5, 10].find(factor => factor * power >= rough * 0.999);
  const first = Math.ceil(low / stride - 1e-9), last = Math.floor(high / stride + 1e-9);
  return Array.from({ length: Math.max(0, last - first + 1) }, (_, index) => (first + index) * stride);
}

function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

const scale = ([low, high], from, to) => value => from + ((value - low) / (high - low || 1)) * (to - from);

// `series` is a list of {name, paint, points}.
function chart(title, key, series) {
  const [width, height, left, bottom] = [320, 150, 44, 132], points = series.flatMap(each => each.points);
  const steps = extent(points.map(point => point[0]));
  let [low, high] = extent(points.map(point => point[1]));
  const margin = (high - low) * 0.08 || Math.abs(high) * 0.1 || 1;
  [low, high] = [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
  const x = scale(steps, left, width - 10), y = scale([low, high], bottom, 8);
  const picture = make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    ticks(low, high, 5).map(value => [
      make("line", { class: "rule", x1: left, x2: width - 6, y1: y(value), y2: y(value) }),
      make("text", { x: left - 6, y: y(value) + 3.5, "text-anchor": "end" }, number(value)),
    ]),
    ticks(...steps, 5, 1).map(step => make("text", { x: x(step), y: height - 3, "text-anchor": "middle" }, number(step))),
    series.map(({ paint, points }) => [
      make("path", {
        d: points.map(([step, value], index) => `${index ? "L" : "M"}${x(step)},${y(value)}`).join(""),
        style: `fill:none;stroke:${paint};stroke-width:1.7;stroke-linejoin:round`,
      }),
      points.length < 16 ? points.map(([step, value]) => make("circle", { cx: x(step), cy: y(value), r: 2.4, style: `fill:${paint}` })) : [],
    ]));
  withTip(picture, event => {
    const box = picture.getBoundingClientRect(), at = ((event.clientX - box.left) / box.width) * width;
    return series.map(({ name, points }) => {
      const [step, value] = points.reduce((best, point) => (Math.abs(x(point[0]) - at) < Math.abs(x(best[0]) - at) ? point : best));
      return `${name}, step ${step}: ${number(value)}`;
    }).join("\n");
  });
  const latest = series.map(({ paint, points }) => make("span", { style: `color:${paint}` }, number(points.at(-1)[1])));
  return make("section", { class: "card chart" },
    make("div", { class: "row spread" }, make("h3", { tip: key }, title), make("div", { class: "row" }, latest)), picture);
}

// `lanes` is a list of {label, height, bars}, and a bar is {start, end, paint, tip, row, rows}.
function lanesChart(lanes, span) {
  const [width, left] = [1300, 96], x = scale(span, left, width - 14);
  let top = 4;
  const drawn = lanes.map(lane => {
    const start = top;
    top += lane.height + 10;
    return [
      make("text", { x: 0, y: start + Math.min(lane.height / 2, 12) + 4, style: "font-size:12px" }, lane.label.slice(0, 15)),
      lane.bars.filter(bar => bar.end >= span[0]).map(({ start: from, end, paint, tip, row = 0, rows = 1 }) => make("rect", {
        x: x(Math.max(from, span[0])), width: Math.max(2.5, x(end) - x(Math.max(from, span[0]))), rx: 1.5, tip, style: `fill:${paint}`,
        y: start + (row * lane.height) / rows, height: Math.max(1, lane.height / rows - (rows > 1 && lane.height / rows > 3 ? 1.5 : 0)),
      })),
    ];
  });
  const rules = ticks(0, span[1] - span[0], 10).map(seconds => [
    make("line", { class: "rule", x1: x(span[0] + seconds), x2: x(span[0] + seconds), y1: 0, y2: top }),
    make("text", { x: x(span[0] + seconds), y: top + 13, "text-anchor": "middle" }, duration(seconds)),
  ]);
  return make("svg", { viewBox: `0 0 ${width} ${top + 18}`, role: "img" }, rules, drawn);
}
