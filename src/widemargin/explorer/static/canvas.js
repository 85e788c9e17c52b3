// Draws the points and the server's responses into the SVG, and converts between data and screen
// coordinates. Strings from the data are set as text, never as markup.

const MARKER_PATHS = [
  "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
  "M-4.4-4.4h8.8v8.8h-8.8z",
  "M0-6l5.6 10h-11.2z",
  "M0-6l6 6-6 6-6-6z",
  "M0 6l5.6-10h-11.2z",
  "M-2-6h4v4h4v4h-4v4h-4v-4h-4v-4h4z",
];
export const getElement = (id) => document.getElementById(id);

export function createSvgElement(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

export function createMarker(label, colors) {
  return createSvgElement("path", { d: MARKER_PATHS[label], fill: colors[label] });
}

function computeTicks(lower, upper, count) {
  const rawStep = (upper - lower) / count,
    power = 10 ** Math.floor(Math.log10(rawStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rawStep);
  const first = Math.ceil(lower / step),
    length = Math.floor(upper / step) - first + 1;
  return Array.from({ length }, (_, i) => +((first + i) * step).toPrecision(12));
}

export class Canvas {
  constructor(colors) {
    this.svg = getElement("plot");
    this.colors = colors;
  }

  // Both axes get the same scale, so that margin widths are not distorted.
  fitView(points, axes) {
    [this.width, this.height] = [this.svg.clientWidth, this.svg.clientHeight];
    const ranges = [0, 1].map((axis) => {
      const values = points.length ? points.map((point) => point[axis]) : [0];
      return [Math.min(-2, ...values), Math.max(2, ...values)];
    });
    const [xSpan, ySpan] = ranges.map(([lower, upper]) => 1.18 * (upper - lower));
    this.scale = Math.min(this.width / xSpan, this.height / ySpan);
    this.bounds = [this.width, this.height].flatMap((pixels, axis) => {
      const middle = (ranges[axis][0] + ranges[axis][1]) / 2,
        half = pixels / this.scale / 2;
      return [middle - half, middle + half];
    });
    this.drawAxes(axes);
  }

  toPixelX(value) {
    return +((value - this.bounds[0]) * this.scale).toFixed(1);
  }
  toPixelY(value) {
    return +((this.bounds[3] - value) * this.scale).toFixed(1);
  }

  getEventPoint(event) {
    const { left, top } = this.svg.getBoundingClientRect();
    return this.translatePoint(
      [this.bounds[0], this.bounds[3]],
      event.clientX - left,
      event.clientY - top,
    );
  }

  // Moves `point` by `right` and `down` pixels, clamped to the view's bounds.
  translatePoint(point, right, down) {
    const [x0, x1, y0, y1] = this.bounds;
    const x = point[0] + right / this.scale,
      y = point[1] - down / this.scale;
    return [Math.min(x1, Math.max(x0, x)), Math.min(y1, Math.max(y0, y))].map((v) => +v.toFixed(3));
  }

  // Formats `point` in the original units of the axes.
  describePoint(point) {
    const formatCoordinate = ({ name, mean = 0, std = 1 }, axis) =>
      `${name} ${+(mean + std * point[axis]).toPrecision(4)}`;
    return this.axes.map(formatCoordinate).join(", ");
  }

  drawAxes(axes) {
    this.axes = axes;
    const elements = [],
      { width, height } = this;
    axes.forEach(({ mean = 0, std = 1 }, axis) => {
      const [lower, upper] = this.bounds.slice(2 * axis).map((edge) => mean + std * edge);
      for (const tick of computeTicks(lower, upper, [width, height][axis] / 70)) {
        const pixel = this[axis ? "toPixelY" : "toPixelX"]((tick - mean) / std);
        const endpoints = axis
          ? { x2: width, y1: pixel, y2: pixel }
          : { x1: pixel, x2: pixel, y2: height };
        const labelPosition = axis ? { x: 4, y: pixel - 3 } : { x: pixel + 3, y: height - 5 };
        elements.push(createSvgElement("line", endpoints));
        if (pixel > 36 && pixel < [width, height][axis] - 20)
          elements.push(createSvgElement("text", labelPosition, tick));
      }
    });
    const xTitle = { x: width - 6, y: height - 22, "text-anchor": "end", class: "name" };
    elements.push(createSvgElement("text", xTitle, axes[0].name));
    elements.push(createSvgElement("text", { x: 5, y: 16, class: "name" }, axes[1].name));
    getElement("axes").replaceChildren(...elements);
  }

  drawPoints(points, hasClasses) {
    this.markerScale = Math.min(
      1,
      Math.max(0.6, Math.sqrt((this.width * this.height) / points.length) / 40),
    );
    getElement("points").replaceChildren(
      ...points.map((point) => {
        const element = createMarker(hasClasses ? point[2] : 0, this.colors);
        element.append(createSvgElement("title", {}));
        return this.positionElement(element, point);
      }),
    );
  }

  positionElement(element, [x, y]) {
    element.setAttribute(
      "transform",
      `translate(${this.toPixelX(x)} ${this.toPixelY(y)}) scale(${this.markerScale})`,
    );
    return element;
  }

  movePoint(index, point) {
    this.positionElement(getElement("points").children[index], point);
  }

  formatPath(lines = []) {
    const toPixels = (line) =>
      line.map((value, i) => (i % 2 ? this.toPixelY(value) : this.toPixelX(value)));
    return lines.map((line) => `M${toPixels(line).join(" ")}`).join("");
  }

  // `points` are those that the response was computed for.
  drawResponse(response, points) {
    const regions = (response.regions ?? []).map(([label, rings]) =>
      createSvgElement("path", { d: this.formatPath(rings), fill: this.colors[label] }),
    );
    getElement("regions").replaceChildren(...regions);
    for (const name of ["boundary", "margins", "slacks"]) {
      getElement(name).setAttribute("d", this.formatPath(response[name]));
    }
    const repeatPath = (indices = [], d) =>
      indices
        .map((i) => `M${this.toPixelX(points[i][0])} ${this.toPixelY(points[i][1])}${d}`)
        .join("");
    const r = 8.5 * this.markerScale,
      ring = `m${-r} 0a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
    getElement("rings").setAttribute("d", repeatPath(response.support, ring));
    getElement("flagged").setAttribute(
      "d",
      repeatPath(response.flagged, "m-7-7l14 14m0-14l-14 14"),
    );
    [...getElement("points").children].forEach(({ firstChild: title }, i) => {
      const role = response.roles?.[i] ?? "";
      if (title.textContent !== role) title.textContent = role;
    });
  }
}
