"use strict";
// Draws the charts of charts.py, samples.py and a history's trend_charts.py, and makes the tables sort and filter.

const CONFIG = {
  responsive: true,
  displaylogo: false,
  showSendToCloud: false, // Plotly's default offers to upload the chart
  modeBarButtons: [["toImage", "resetScale2d"]],
};
const PRINT_WIDTH = 680; // pixels between the margins of A4
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const seriesColour = (index) => colour("series").split(" ")[index % 8];
const sections = JSON.parse(document.getElementById("data").textContent);
const articles = [...document.querySelectorAll("article")];
const sectionOf = (element) => sections[articles.indexOf(element.closest("article"))];
const colourOf = (element, name) => seriesColour(sectionOf(element).colours[name]);
// Plotly reads tags in any text, links among them.
const escapeTags = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text, most) => (text.length > most ? `${text.slice(0, most / 2 - 1)}…${text.slice(-most / 2)}` : text);

function axis(title, logarithmic, more = {}) {
  return {
    title: { text: escapeTags(title), standoff: 8 },
    type: logarithmic ? "log" : "linear",
    automargin: true,
    gridcolor: colour("rule"),
    zeroline: false,
    exponentformat: "none",
    separatethousands: true,
    minorloglabels: "complete",
    ...more,
  };
}

// Plotly would label each of 1 to 9 in every decade, one over another.
const sparseTicks = (logarithmic, values) =>
  logarithmic ? { dtick: Math.max(...values) < 3000 * Math.min(...values) ? "D2" : 1 } : { rangemode: "tozero" };

function draw(element, traces, layout) {
  const font = { color: colour("ink"), family: getComputedStyle(document.body).fontFamily, size: 12 };
  const common = {
    font,
    height: 320,
    margin: { l: 10, r: 16, t: 10, b: 10 },
    paper_bgcolor: colour("paper"),
    plot_bgcolor: colour("paper"),
    hovermode: "closest",
    dragmode: matchMedia("(any-pointer: coarse)").matches ? false : "zoom", // A swipe must scroll the page.
    showlegend: traces.some((trace) => trace.name && trace.showlegend !== false),
    legend: { orientation: "h", x: 0, y: 1.03, yanchor: "bottom" },
  };
  element.style.height = `${layout.height ?? common.height}px`;
  // A chart keeps its width on screen when it is printed, so it is scaled down to the width of the paper.
  element.style.setProperty("--print-zoom", Math.min(1, PRINT_WIDTH / element.clientWidth));
  Plotly.react(element, traces, { ...common, ...layout }, CONFIG);
}

function errorBars(points, shade) {
  return {
    array: points.map((point) => (point.interval ? point.interval[1] - point.y : null)),
    arrayminus: points.map((point) => (point.interval ? point.y - point.interval[0] : null)),
    color: shade,
    thickness: 1.5,
    width: 3,
  };
}

// A ratio's axis is logarithmic, so that twice and half look alike, but it is read as a change.
function ratioAxis(points) {
  const reach = (end) => Math.max(0.02, ...points.map((point) => end * Math.log10(point.y)));
  const extent = (end, side) => {
    const ends = points.map((point) => end * Math.log10(point.interval?.[side] || point.y));
    return Math.min(Math.max(reach(end), ...ends), reach(end) + 0.3);
  };
  const [low, high] = [-extent(-1, 0), extent(1, 1)];
  const span = high - low;
  const step = [0.01, 0.02, 0.05, 0.1].find((size) => span * 2.3 < size * 10);
  const ticks = step
    ? Array.from({ length: 41 }, (_, index) => 1 + (index - 20) * step)
    : span < 1.3
      ? [0.05, 0.1, 0.2, 0.33, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10, 20]
      : Array.from({ length: 13 }, (_, index) => 10 ** (index - 6)).flatMap((ten) => (span < 4 ? [ten, 2 * ten, 5 * ten] : [ten]));
  const label = (ratio) => {
    const percent = Math.round((ratio - 1) * 100);
    if (ratio >= 2 || ratio < 0.1) return `${+ratio.toPrecision(2)}×`;
    return percent ? `${percent > 0 ? "+" : "−"}${Math.abs(percent)}%` : "0";
  };
  const tickvals = ticks.filter((tick) => tick > 0);
  return axis("", true, { range: [low - span / 20, high + span / 20], tickvals, ticktext: tickvals.map(label) });
}

function drawRows(element, chart) {
  const points = chart.series[0].points.map((point, index) => ({ ...point, index }));
  const isForest = chart.kind === "forest";
  const groups = Map.groupBy(points, (point) => `${point.tone} ${point.verdict}`);
  const traces = [...groups.values()].map((matching) => {
    const shade = colour(isForest ? matching[0].tone : "plain");
    return {
      name: escapeTags(matching[0].verdict),
      showlegend: Boolean(matching[0].verdict),
      mode: "markers",
      x: matching.map((point) => point.y),
      y: matching.map((point) => point.index),
      error_x: errorBars(matching, shade),
      marker: { color: shade, size: 8, symbol: /^[A-Z]/.test(matching[0].verdict) ? "x" : "circle" }, // A fault is in capitals.
      hoverinfo: "text",
      hovertext: matching.map((point) => `${escapeTags(point.label)}<br>${escapeTags(point.text)}`),
    };
  });
  const room = Math.max(16, Math.min(60, 2 * Math.floor(element.clientWidth / 32)));
  draw(element, traces, {
    height: 60 + 24 * points.length + (isForest ? 20 * (element.clientWidth < 600 ? traces.length : 1) : 0),
    xaxis: isForest ? ratioAxis(points) : axis(chart.y.title, chart.y.logarithmic, sparseTicks(chart.y.logarithmic, points.map((point) => point.y))),
    yaxis: axis("", false, {
      range: [points.length - 0.4, -0.6],
      tickvals: points.map((point) => point.index),
      ticktext: points.map((point) => escapeTags(shortened(point.label, room))),
      ticklabelstandoff: 8,
      showgrid: !isForest,
      fixedrange: true,
    }),
    shapes: isForest ? [{ type: "line", x0: 1, x1: 1, yref: "paper", y0: 0, y1: 1, line: { color: colour("faint"), width: 1 } }] : [],
  });
}

function drawScatter(element, chart) {
  const traces = chart.series.map(({ name, points }) => ({
    name: escapeTags(name),
    mode: "markers+text",
    x: points.map((point) => point.x),
    y: points.map((point) => point.y),
    text: points.map((point) => escapeTags(shortened(point.label, 30))),
    textposition: "top center",
    cliponaxis: false,
    marker: {
      color: points.map((point) => colour(point.tone)),
      symbol: points.map((point) => (["bad", "unsure"].includes(point.tone) ? "x" : "circle")),
      size: 10,
    },
    hoverinfo: "text",
    hovertext: points.map((point) => `${escapeTags(point.label)}<br>${escapeTags(point.text)}`),
  }));
  const scale = ({ title, logarithmic }, key) =>
    axis(title, logarithmic, logarithmic ? sparseTicks(true, traces.flatMap((trace) => trace[key])) : {});
  draw(element, traces, { height: 380, xaxis: scale(chart.x, "x"), yaxis: scale(chart.y, "y") });
}

function drawLines(element, chart) {
  const traces = chart.series.map(({ name, points }) => ({
    name: escapeTags(shortened(name, 60)),
    showlegend: name !== "time",
    mode: "lines+markers+text",
    x: points.map((point) => point.x),
    y: points.map((point) => point.y),
    text: points.map((point) => escapeTags(point.label)),
    textposition: "top left",
    cliponaxis: false,
    marker: {
      size: points.map((point) => (point.label ? 13 : 6)),
      symbol: points.map((point) => (point.label ? "diamond" : "circle")),
      line: { width: 0 },
      opacity: 1,
    },
    error_y: errorBars(points, colourOf(element, name)),
    line: { color: colourOf(element, name), width: 2 },
    hoverinfo: "text",
    hovertext: points.map((point) => `${escapeTags(name)}<br>${escapeTags(point.text)}`),
  }));
  const all = traces.flatMap((trace) => trace.x);
  for (const { label, y } of chart.levels) {
    const line = { color: colour("bad"), dash: "dash", width: 1.5 };
    traces.push({ name: escapeTags(label), mode: "lines", x: [Math.min(...all), Math.max(...all)], y: [y, y], line, hoverinfo: "skip" });
  }
  const band = { type: "rect", yref: "paper", y0: 0, y1: 1, layer: "below", fillcolor: colour("panel"), line: { width: 0 } };
  const sizes = [...new Set(traces.flatMap((trace) => trace.x))];
  const ticks = sizes.length <= 12 && chart.x.logarithmic && sizes.every((size) => String(size).length < 11) ? { tickvals: sizes, ticktext: sizes.map(String) } : {};
  draw(element, traces, {
    shapes: chart.band ? [{ ...band, x0: chart.band[0], x1: chart.band[1] }] : [],
    xaxis: axis(chart.x.title, chart.x.logarithmic, ticks),
    yaxis: axis(chart.y.title, chart.y.logarithmic, sparseTicks(chart.y.logarithmic, traces.flatMap((trace) => trace.y))),
  });
}

const DRAWERS = { forest: drawRows, bars: drawRows, lines: drawLines, scatter: drawScatter };

function drawView(article, section) {
  const view = section.views[article.querySelector(".views select")?.selectedIndex];
  if (!view) return;
  const area = article.querySelector(".views .charts");
  for (const old of area.querySelectorAll(".js-plotly-plot")) Plotly.purge(old);
  const element = (tag, fields) => Object.assign(document.createElement(tag), fields);
  const figures = view.charts.map((chart) => {
    const figure = element("figure");
    figure.append(element("h3", { textContent: chart.title }), element("div"), element("figcaption", { className: "caption", textContent: chart.caption }));
    return figure;
  });
  area.replaceChildren(...figures);
  view.charts.forEach((chart, index) => DRAWERS[chart.kind](figures[index].children[1], chart));
}

function drawDistribution(element, plots) {
  const { low, high, logarithmic, series } = plots;
  const edge = (share) => (logarithmic ? low * (high / low) ** share : low + (high - low) * share);
  const traces = series.map(({ name, counts, total }) => ({
    name: escapeTags(shortened(name, 40)),
    mode: "lines",
    x: [low, ...counts.map((_, bin) => edge(bin / counts.length)), high],
    y: [0, ...counts.map((count) => count / total), 0],
    line: { color: colourOf(element, name), shape: "hv", width: 1.5 },
    fill: "tozeroy",
    opacity: 0.8,
    hoverinfo: "x+y",
  }));
  draw(element, traces, {
    xaxis: axis(`time (${plots.unit})`, logarithmic),
    yaxis: axis("share of samples", false, { tickformat: ".0%", rangemode: "tozero" }),
  });
  const total = series.reduce((sum, variant) => sum + variant.total, 0);
  const beyond = total - series.flatMap((variant) => variant.counts).reduce((sum, count) => sum + count, 0);
  element.nextElementSibling.textContent =
    `${total.toLocaleString("en")} samples.` + (beyond ? ` The slowest ${beyond.toLocaleString("en")} lie beyond the right edge.` : "");
}

function drawOrder(element, plots) {
  const traces = plots.series.flatMap(({ name, positions, times, discarded }) =>
    ["circle", "circle-open"].map((symbol, isDiscarded) => {
      const select = (values) => values.filter((_, sample) => discarded.includes(sample) === Boolean(isDiscarded));
      return {
        name: escapeTags(shortened(name, 40)),
        showlegend: !isDiscarded,
        mode: "markers",
        x: select(positions),
        y: select(times),
        marker: { color: colourOf(element, name), size: times.length > 200 ? 4 : 6, opacity: 0.7, symbol },
        hoverinfo: "x+y",
      };
    }),
  );
  const times = plots.series.flatMap((variant) => variant.times);
  const isWide = Math.min(...times) > 0 && Math.max(...times) > 10 * Math.min(...times);
  draw(element, traces, { xaxis: axis("sample", false), yaxis: axis(`time (${plots.unit})`, isWide, isWide ? sparseTicks(true, times) : {}) });
  const subset = `${times.length.toLocaleString("en")} of ${plots.taken.toLocaleString("en")}: evenly spaced, and the slowest.`;
  const rings = "Rings are warm-up or disturbed samples.";
  const captions = [times.length < plots.taken && subset, plots.series.some((variant) => variant.discarded.length) && rings];
  element.nextElementSibling.textContent = captions.filter(Boolean).join(" ");
}

function drawSamples(article, section) {
  const plots = section.plots[article.querySelector(".samples select")?.selectedIndex];
  if (plots) {
    drawDistribution(article.querySelector(".distribution"), plots);
    drawOrder(article.querySelector(".order"), plots);
  }
}

function drawTrend(article, { trends }) {
  if (!trends) return;
  const { x, y, levels, steps = [], axis: title } = trends.each[article.querySelector(".trends select").selectedIndex];
  const runs = {
    mode: "markers",
    x,
    y,
    marker: { color: seriesColour(0), size: x.length > 200 ? 4 : 7, opacity: 0.7 },
    hoverinfo: "text",
    hovertext: x.map((index, n) => `${escapeTags(trends.moments[index].join(", "))}<br>${y[n]}`),
  };
  const lines = {
    mode: "lines",
    x: levels.flatMap(([start, end]) => [start, end]),
    y: levels.flatMap(([, , level]) => [level, level]),
    line: { color: seriesColour(1), width: 2 },
    hoverinfo: "skip",
  };
  const span = x.at(-1) - x[0];
  const tickvals = [...new Set(Array.from({ length: 7 }, (_, n) => x[0] + Math.round((n * span) / 6)))];
  const ticktext = tickvals.map((index) => trends.moments[index].map(escapeTags).join("<br>"));
  const annotations = steps.map(([at, text], index) => ({
    x: at,
    y: 1,
    yref: "paper",
    text: escapeTags(text),
    showarrow: false,
    xanchor: at > x[0] + span / 2 ? "right" : "left",
    yanchor: "top",
    yshift: -16 * (index % 4),
  }));
  const line = { color: colour("faint"), dash: "dot", width: 1 };
  const shapes = steps.map(([at]) => ({ type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line }));
  draw(article.querySelector(".trend"), [runs, lines], { height: 380, annotations, shapes, xaxis: axis("", false, { tickvals, ticktext }), yaxis: axis(title, false) });
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const { compare } = new Intl.Collator("en", { numeric: true });
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, text: cell.textContent, value: Number(cell.dataset.value) };
  });
  // Empty cells come last either way.
  keyed.sort((a, b) => !a.text - !b.text || sign * (a.value - b.value || compare(a.text, b.text)));
  const sorted = document.createDocumentFragment();
  for (const { row } of keyed) sorted.append(row);
  body.append(sorted);
}

// The charts are hidden meanwhile, so that the matching lines come right below the filter.
function filter(article, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  for (const grid of article.querySelectorAll(".results .grid, .findings > .grid")) {
    const title = grid.querySelector("h3")?.textContent ?? "";
    const rows = [...grid.querySelectorAll("tbody tr")];
    for (const row of rows) {
      const text = [title, row.dataset.words, ...[...row.cells].map((cell) => cell.textContent)].join(" ").toLowerCase();
      row.hidden = !words.every((word) => text.includes(word));
    }
    grid.hidden = words.length > 0 && rows.every((row) => row.hidden);
  }
  const wasFiltered = article.classList.contains("is-filtered");
  article.classList.toggle("is-filtered", words.length > 0);
  if (wasFiltered && !words.length) drawAll();
}

function showView(article, select, name) {
  if (!getSelection().isCollapsed) return; // The reader is copying a name.
  select.value = name;
  article.querySelector("header input").value = "";
  filter(article, "");
  select.dispatchEvent(new Event("change"));
  select.closest("section").scrollIntoView();
}

function drawAll() {
  articles.forEach((article, index) => {
    article.querySelectorAll(".chart").forEach((element, number) => {
      const chart = sections[index].charts[number];
      DRAWERS[chart.kind](element, chart);
    });
    drawSamples(article, sections[index]);
    drawTrend(article, sections[index]);
    drawView(article, sections[index]);
  });
}

articles.forEach((article, index) => {
  for (const [name, drawer] of Object.entries({ samples: drawSamples, trends: drawTrend, views: drawView })) {
    article.querySelector(`.${name} select`)?.addEventListener("change", () => drawer(article, sections[index]));
  }
  const select = article.querySelector(".samples select, .views select");
  const names = new Set([...(select?.options ?? [])].map((option) => option.value));
  for (const row of article.querySelectorAll("tbody tr")) {
    if (!names.has(row.dataset.view)) continue;
    row.classList.add("shows-view");
    row.addEventListener("click", () => showView(article, select, row.dataset.view));
  }
  article.querySelector("header input").addEventListener("input", (event) => filter(article, event.target.value));
  for (const heading of article.querySelectorAll(".results thead th")) {
    heading.tabIndex = 0;
    heading.addEventListener("click", () => sortBy(heading));
    heading.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(heading));
  }
});
matchMedia("screen and (prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawAll();
