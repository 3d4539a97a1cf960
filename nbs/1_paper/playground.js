// The sliders of "Two things to try". A classic script with no dependencies, so that it loads from a file:// page.
"use strict";

// ---- The mathematics ----

const DELTA = 0.025;
const DRAWS = 10000;

const normalDensity = (z) => Math.exp((-z * z) / 2) / Math.sqrt(2 * Math.PI);

/** Φ(z) = 1/2 + g(z) (z + z³/3 + z⁵/15 + …). */
function normalCdf(z) {
  if (Math.abs(z) > 8) return z > 0 ? 1 : 0;
  let sum = 0;
  for (let term = z, k = 3; sum + term !== sum; k += 2) {
    sum += term;
    term *= (z * z) / k;
  }
  return 0.5 + normalDensity(z) * sum;
}

/** kl(u ‖ v), between two coins. */
function binaryKl(u, v) {
  const term = (a, b) => (a === 0 ? 0 : a * Math.log(a / b));
  return term(u, v) + term(1 - u, 1 - v);
}

/** The largest v with kl(u ‖ v) ≤ c, rounded up. */
function klInverse(u, c) {
  let low = u;
  let high = 1;
  while (high - low > 1e-13) {
    const middle = (low + high) / 2;
    if (binaryKl(u, middle) > c) high = middle;
    else low = middle;
  }
  return Math.min(1, high + 1e-10);
}

const penalty = (kl, m) => (kl + Math.log((2 * Math.sqrt(m)) / DELTA)) / m;
const bound = (loss, kl, m) => klInverse(loss, penalty(kl, m));

/** Standard normals, the same at every visit: Lehmer's generator and the Box-Muller transform. */
function normals(seed) {
  const uniform = () => (seed = (seed * 48271) % 2147483647) / 2147483647;
  return () => Math.sqrt(-2 * Math.log(uniform())) * Math.cos(2 * Math.PI * uniform());
}

/**
 * Networks of the normal prior, on an input of mean square 1. Returns a function from a width to the score's draws,
 * its exact M and Q, and the nodes. A wider network adds nodes to a narrower one, so no node is drawn twice.
 */
function networks() {
  const prior = normals(20260);
  const noise = normals(31415);
  const found = [{ nodes: [], sums: new Float64Array(DRAWS), mean: 0, variance: 0 }];

  function widen(narrower, width) {
    const wider = { ...narrower, nodes: [...narrower.nodes], sums: narrower.sums.slice() };
    const added = Array.from({ length: width - wider.nodes.length }, () => ({ b: prior(), mu: prior() }));
    for (const { b, mu } of added) {
      const mean = b * normalCdf(b) + normalDensity(b);
      const square = b * mean + normalCdf(b);
      wider.mean += mu * mean;
      wider.variance += square + mu * mu * (square - mean * mean);
      for (let draw = 0; draw < DRAWS; draw++) {
        const input = b + noise();
        if (input > 0) wider.sums[draw] += (mu + noise()) * input;
      }
    }
    wider.nodes.push(...added);
    return wider;
  }

  return (width) => {
    const level = Math.log2(width) + 1;
    while (found.length <= level) found.push(widen(found.at(-1), 2 ** (found.length - 1)));
    const { nodes, sums, mean, variance } = found[level];
    const root = Math.sqrt(width);
    return { nodes, scores: sums.map((sum) => sum / root), M: mean / root, Q: variance / width };
  };
}

/** The largest gap between the distribution function of these values and the standard normal's. */
function largestGap(values) {
  const gaps = values.slice().sort().map((z, rank) => Math.abs(normalCdf(z) - (rank + 0.5) / values.length));
  return Math.max(...gaps) + 0.5 / values.length;
}

// ---- Drawing ----

const PLOT = { left: 46, right: 346, top: 12, bottom: 182 };
const scale = (from, to, start, end) => (value) => start + ((value - from) / (to - from)) * (end - start);
const steps = (from, to, count) => Array.from({ length: count + 1 }, (_, k) => from + ((to - from) * k) / count);
const grouped = (value) => value.toLocaleString("en-GB");
const percentUp = (value) => `${(Math.ceil(value * 1e4) / 100).toFixed(2)}%`;

const line = (points, kind) => `<polyline class="${kind}" points="${points.join(" ")}"/>`;
const level = (y, kind) => line([[PLOT.left, y], [PLOT.right, y]], kind);
const text = (x, y, anchor, words) => `<text x="${x}" y="${y}" text-anchor="${anchor}">${words}</text>`;

/** Axes from lists of [position, label]. */
function axes(xTicks, yTicks, xLabel) {
  return [
    ...yTicks.map(([y, label]) => level(y, "grid") + text(PLOT.left - 6, y + 4, "end", label)),
    ...xTicks.map(([x, label]) => text(x, PLOT.bottom + 17, "middle", label)),
    level(PLOT.bottom, "axis"),
    text((PLOT.left + PLOT.right) / 2, PLOT.bottom + 35, "middle", xLabel),
  ].join("");
}

/**
 * Fill an element with a picture, a sentence and sliders. Each slider picks from its list of `values`, and
 * `draw` turns the chosen values into the picture and the sentence.
 */
function mount(id, description, sliders, draw) {
  const root = document.getElementById(id);
  const controls = sliders.map(
    ({ label, values, start }, k) =>
      `<div class="slider"><label for="${id}-${k}">${label}</label><span aria-hidden="true"></span>` +
      `<input id="${id}-${k}" type="range" autocomplete="off" min="0" max="${values.length - 1}" value="${values.indexOf(start)}"></div>`,
  );
  root.innerHTML = `<svg viewBox="0 0 360 224" role="img" aria-label="${description}"></svg>
    ${controls.join("")}<p role="status"></p>`;
  const inputs = root.querySelectorAll("input");

  function update() {
    const chosen = sliders.map(({ values }, k) => values[inputs[k].valueAsNumber]);
    sliders.forEach(({ format }, k) => {
      inputs[k].previousElementSibling.textContent = format(chosen[k]);
      inputs[k].setAttribute("aria-valuetext", format(chosen[k]));
    });
    const { picture, sentence } = draw(...chosen);
    root.querySelector("svg").innerHTML = picture;
    root.querySelector("p").innerHTML = sentence;
  }

  root.addEventListener("input", update);
  update();
}

function mountWidth() {
  const network = networks();
  const [reach, bins, ceiling] = [4, 40, 0.8];
  const binWidth = (2 * reach) / bins;
  const x = scale(-reach, reach, PLOT.left, PLOT.right);
  const y = scale(0, ceiling, PLOT.bottom, PLOT.top);
  const frame = axes(
    [[x(-2), "M − 2√Q"], [x(0), "M"], [x(2), "M + 2√Q"]],
    [0, 0.4, 0.8].map((density) => [y(density), density]),
    "score",
  );
  const curve = line(steps(-reach, reach, 100).map((z) => [x(z), y(normalDensity(z))]), "curve");
  const slider = { label: "Hidden nodes, n", values: steps(0, 10, 10).map((k) => 2 ** k), start: 2, format: grouped };

  mount("width-playground", "A histogram of the score under its predicted Gaussian", [slider], (width) => {
    const { scores, M, Q } = network(width);
    const standard = scores.map((score) => (score - M) / Math.sqrt(Q));
    const counts = new Array(bins).fill(0);
    for (const z of standard) if (Math.abs(z) < reach) counts[Math.floor((z + reach) / binWidth)] += 1;
    const bars = counts.map((count, k) => {
      const density = count / DRAWS / binWidth;
      const [left, top] = [x(k * binWidth - reach), y(Math.min(density, ceiling))];
      const bar = `<rect x="${left}" y="${top}" width="${x(binWidth) - x(0) - 0.5}" height="${PLOT.bottom - top}"/>`;
      return density > ceiling ? bar + text(left + 3.5, top - 1, "middle", "↑") : bar;
    });
    const noise = 1.36 / Math.sqrt(DRAWS); // Kolmogorov's 95% point
    return {
      picture: frame + bars.join("") + curve,
      sentence: `Ask how often the score falls below some level, and the curve is wrong by at most
        <strong>${(100 * largestGap(standard)).toFixed(1)} points</strong> in 100.
        Sampling alone can explain ${(100 * noise).toFixed(1)}.`,
    };
  });
}

function mountBound() {
  const x = scale(0, 6, PLOT.left, PLOT.right);
  const y = scale(0, 1, PLOT.bottom, PLOT.top);
  const frame = axes(
    ["1", "100", "10,000", "10⁶"].map((label, k) => [x(2 * k), label]),
    [0, 25, 50, 75, 100].map((percent) => [y(percent / 100), `${percent}%`]),
    "KL, on a logarithmic scale",
  );
  const decades = (from, to) => [
    ...steps(from, to - 1, to - 1 - from).flatMap((k) => [1, 1.5, 2, 3, 4, 6, 8].map((digit) => digit * 10 ** k)),
    10 ** to,
  ];
  const halfPercents = steps(0, 100, 100).map((k) => k / 200);
  const sliders = [
    { label: "Loss, L", values: halfPercents, start: 0.07, format: (loss) => `${(100 * loss).toFixed(1)}%` },
    { label: "KL", values: decades(0, 6), start: 3000, format: grouped },
    { label: "Examples, m", values: decades(1, 7), start: 60000, format: grouped },
  ];

  mount("bound-playground", "The bound rising with the KL, from the loss to 100%", sliders, (loss, kl, m) => {
    const ceiling = bound(loss, kl, m);
    const curve = line(steps(0, 6, 120).map((power) => [x(power), y(bound(loss, 10 ** power, m))]), "curve");
    const floor = level(y(loss), "loss") + text(PLOT.right, y(loss) - 4, "end", "loss");
    return {
      picture: `${frame}${floor}${curve}<circle cx="${x(Math.log10(kl))}" cy="${y(ceiling)}" r="5"/>`,
      sentence: `The penalty is ${Number(penalty(kl, m).toPrecision(3))}. With probability 97.5%, the true error is at most
        <strong>${percentUp(ceiling)}</strong>.`,
    };
  });
}

if (typeof document === "undefined") {
  module.exports = { bound, klInverse, networks }; // for the tests, which run under Node
} else {
  mountWidth();
  mountBound();
}
