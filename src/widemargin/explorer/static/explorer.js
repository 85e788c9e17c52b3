// The page's state and controls. Every change requests a new fit from the server.

import { Canvas, createMarker, createSvgElement, getElement } from "./canvas.js";
import { addKeyListeners, addPointerListeners } from "./editing.js";
import { History } from "./history.js";

// [minimum, maximum, initial value, step]. A slider without a step has a logarithmic scale.
const SLIDERS = {
  C: [0.01, 1000, 1],
  budget: [0.1, 2000, 10],
  nu: [0.01, 1, 0.3, 0.01],
  epsilon: [0, 1.5, 0.3, 0.01],
  degree: [1, 6, 2, 1],
  gamma: [0.01, 30, 0.5],
  coef0: [-3, 3, 1, 0.1],
};
// Each task's default settings. A preset's settings for the same task override them.
const TASK_DEFAULTS = {
  classification: { formulation: "C", kernel: "linear" },
  regression: { formulation: "C", kernel: "rbf" },
  outliers: { formulation: "nu", kernel: "rbf", sliders: { nu: 0.15, gamma: 0.2 } },
};
const DEFAULT_CLASS_NAMES = ["A", "B", "C", "D"],
  ERASER = "erase",
  FILE_PRESET = "";
const COLUMN_SELECTS = ["x_column", "y_column", "class_column"];

const token = location.search;
const config = await (await fetch(`config${token}`)).json();
const canvas = new Canvas(config.colors),
  history = new History(token);
// A point is [x, y, label]. A point from the file also has its row index, until it is moved.
const state = (history.state ??= {});
let tool = 0,
  isBusy = false,
  isStale = false,
  mayAdjust = false,
  code = "";

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createRadio(name, value, checked, onchange, ...children) {
  const input = createElement("input", { type: "radio", name, value, checked, onchange });
  return createElement("label", {}, input, ...children);
}

// One request is in flight at a time. Changes made meanwhile are sent together in the next one.
async function requestFit() {
  getElement("undo").disabled = !history.undoStack.length;
  getElement("redo").disabled = !history.redoStack.length;
  isStale = true;
  if (isBusy) return;
  isBusy = true;
  getElement("plot").setAttribute("aria-busy", true);
  while (isStale) {
    isStale = false;
    const points = state.points.slice();
    const body = JSON.stringify({ ...state, bounds: canvas.bounds, adjust: mayAdjust });
    try {
      const reply = await fetch(`solve${token}`, { method: "POST", body });
      showResponse(reply.ok ? await reply.json() : { message: await reply.text() }, points);
    } catch {
      showResponse(
        { message: "The explorer has stopped. Start widemargin explore again." },
        points,
      );
    }
  }
  isBusy = mayAdjust = false;
  getElement("plot").setAttribute("aria-busy", false);
}

function showResponse(response, points) {
  if (response.sliders && !isStale) {
    Object.assign(state.sliders, response.sliders);
    showSliders();
  }
  canvas.drawResponse(response, points);
  Object.assign(getElement("message"), {
    hidden: !response.message,
    textContent: response.message ?? "",
  });
  getElement("statistics").replaceChildren(
    ...(response.statistics ?? []).flatMap(([name, value]) => [
      createElement("dt", {}, name),
      createElement("dd", {}, value),
    ]),
  );
  if (code !== response.code) getElement("copy-status").textContent = "";
  code = response.code ?? "";
  getElement("code").replaceChildren(
    ...code
      .split("\n")
      .map((line) =>
        createElement(
          "div",
          { className: /^([Xy] = |table = table.loc)/.test(line) ? "data" : "" },
          line,
        ),
      ),
  );
}

function showPoints() {
  canvas.drawPoints(state.points, state.task === "classification");
  if (state.columns) {
    const pointCount = state.points.filter((point) => point.length > 3).length;
    getElement("sample-note").textContent =
      `${pointCount} of ${config.table.row_count.toLocaleString("en")} rows are ` +
      "shown. The model sees them standardised, and the sliders and statistics are in those units.";
  }
  requestFit();
}

function showControls() {
  const formulations = config.formulations.filter(([task]) => task === state.task);
  const options = {
    task: Object.keys(TASK_DEFAULTS),
    formulation: formulations.map(([, formulation]) => formulation),
    kernel: Object.keys(config.kernels),
  };
  const focused = document.activeElement.name;
  for (const [name, values] of Object.entries(options)) {
    const handleChange = ({ target: { value } }) => {
      if (name === "task") switchTask(value);
      [state[name], mayAdjust] = [value, true];
      showControls();
    };
    const radios = values.map((value) =>
      createRadio(name, value, value === state[name], handleChange, value),
    );
    getElement(name).replaceChildren(getElement(name).firstChild, ...radios);
    if (name === focused) getElement(name).querySelector(":checked").focus();
  }
  const [, , formulationSliders] = formulations.find(
    ([, formulation]) => formulation === state.formulation,
  );
  const visibleSliders = [...formulationSliders, ...config.kernels[state.kernel]];
  for (const name in SLIDERS)
    getElement(name).parentElement.hidden = !visibleSliders.includes(name);
  getElement("outlier-legend").hidden = state.task !== "outliers";
  getElement("class_column").parentElement.hidden =
    state.task !== "classification" || !getElement("class_column").length;
  showSliders();
  showTools();
  showPoints();
}

function showTools() {
  const names = state.task === "classification" ? state.class_names : ["point"];
  if (tool >= names.length) tool = 0;
  const createToolRadio = (value, ...children) =>
    createRadio(
      "tool",
      value,
      value === tool,
      () => {
        tool = value;
      },
      ...children,
    );
  getElement("tools").replaceChildren(
    ...names.map((name, label) => {
      const icon = createSvgElement("svg", { viewBox: "-7 -7 14 14" });
      icon.append(createMarker(label, config.colors));
      return createToolRadio(label, icon, name);
    }),
    createToolRadio(ERASER, "eraser"),
  );
}

// A logarithmic slider's raw value is an exponent, so its text is set for screen readers too.
function showSliders(activeName) {
  for (const [name, value] of Object.entries(state.sliders)) {
    if (name !== activeName) getElement(name).value = SLIDERS[name][3] ? value : Math.log10(value);
    getElement(name).setAttribute("aria-valuetext", value);
    getElement(name).nextSibling.textContent = value;
  }
}

function addSlider(name, [lower, upper, , step]) {
  const [min, max] = step ? [lower, upper] : [lower, upper].map(Math.log10);
  const input = createElement("input", { type: "range", id: name, min, max, step: step ?? 0.02 });
  input.setAttribute("aria-label", name);
  input.oninput = () => {
    state.sliders[name] = step ? +input.value : +(10 ** input.value).toPrecision(2);
    mayAdjust = false;
    showSliders(name);
    requestFit();
  };
  getElement("sliders").append(
    createElement("label", { className: "row" }, name, input, createElement("output", {})),
  );
}

function showScene() {
  getElement("preset").value = state.preset;
  getElement("columns").hidden = !state.columns;
  getElement("sample-note").textContent = "";
  for (const id of COLUMN_SELECTS) getElement(id).selectedIndex = state.columns?.[id] ?? 0;
  canvas.fitView(
    [...getSourceData().points, ...state.points],
    getSourceData().axes ?? [{ name: "x" }, { name: "y" }],
  );
  showControls();
}

// Returns the unedited points of the preset or the file, with their axes, class names and settings.
function getSourceData() {
  if (!state.columns) return config.presets[state.preset];
  const { numeric_columns, class_columns, row_indices, task } = config.table;
  const classColumn = class_columns[state.columns.class_column];
  const axes = [state.columns.x_column, state.columns.y_column].map((i) => numeric_columns[i]);
  // Only classification excludes the rows whose class is missing (label -1).
  const minLabel = state.task === "classification" ? -1 : 0;
  const getLabel = (i) => Math.max(minLabel, classColumn?.values[i] ?? 0);
  const points = row_indices
    .map((rowIndex, i) => [...axes.map(({ values }) => values[i]), getLabel(i), rowIndex])
    .filter((point) => !point.includes(null) && point[2] >= 0);
  return { points, axes, class_names: classColumn?.names.map(String), settings: { task } };
}

function applyTaskDefaults(task) {
  const { settings } = getSourceData(),
    { sliders, ...defaults } = TASK_DEFAULTS[task];
  const initialValues = Object.entries(SLIDERS).map(([name, [, , value]]) => [name, value]);
  Object.assign(state, { task }, defaults, settings.task === task ? settings : {});
  state.sliders = { ...Object.fromEntries(initialValues), ...sliders };
}

function switchTask(task) {
  const pointCount = getSourceData().points.length;
  history.saveSnapshot();
  applyTaskDefaults(task);
  if (getSourceData().points.length !== pointCount) loadPoints();
}

function loadPoints() {
  const { points, class_names: names = [] } = getSourceData();
  state.points = points.slice();
  state.class_names =
    state.columns && names.length ? names : [...names, ...DEFAULT_CLASS_NAMES.slice(names.length)];
  mayAdjust = true;
  showScene();
}

function loadPreset(preset) {
  Object.assign(state, {
    preset,
    columns: preset === FILE_PRESET ? { ...config.table.columns } : null,
  });
  applyTaskDefaults(getSourceData().settings.task);
  loadPoints();
}

function navigateHistory(direction) {
  const getSourceKey = () => JSON.stringify([state.preset, state.columns]),
    previousKey = getSourceKey();
  history[direction]();
  (getSourceKey() === previousKey ? showControls : showScene)();
}

function applyEdit(change) {
  history.saveSnapshot();
  change();
  showPoints();
}

const editor = {
  getPoints: () => state.points,
  isErasing: () => tool === ERASER,
  describePoint: (index) =>
    `point ${index + 1} of ${state.points.length}` +
    (state.task === "classification" ? `, ${state.class_names[state.points[index][2]]}` : ""),
  addPoint(position) {
    if (state.points.length >= config.max_points) return -1;
    applyEdit(() => state.points.push([...position, tool]));
    return state.points.length - 1;
  },
  erasePoint(index) {
    if (index >= 0) applyEdit(() => state.points.splice(index, 1));
  },
  movePoint(index, position, isFirstStep) {
    if (isFirstStep) history.saveSnapshot();
    state.points[index] = [...position, state.points[index][2]];
    canvas.movePoint(index, position);
    requestFit();
  },
};

for (const [name, range] of Object.entries(SLIDERS)) addSlider(name, range);
if (config.table) {
  getElement("preset").append(new Option(config.table.name, FILE_PRESET));
  for (const id of COLUMN_SELECTS) {
    const choices = config.table[id === "class_column" ? "class_columns" : "numeric_columns"];
    getElement(id).append(...choices.map(({ name }) => new Option(name)));
    getElement(id).onchange = () => {
      history.saveSnapshot();
      const { columns } = state,
        selectedIndex = getElement(id).selectedIndex;
      const otherAxis = { x_column: "y_column", y_column: "x_column" }[id];
      if (otherAxis && columns[otherAxis] === selectedIndex) columns[otherAxis] = columns[id];
      columns[id] = selectedIndex;
      loadPoints();
    };
  }
}
getElement("preset").append(...Object.keys(config.presets).map((name) => new Option(name)));
getElement("preset").onchange = ({ target }) => {
  history.saveSnapshot();
  loadPreset(target.value);
};
getElement("clear").onclick = () =>
  applyEdit(() => {
    state.points = [];
  });
for (const direction of ["undo", "redo"])
  getElement(direction).onclick = () => navigateHistory(direction);
document.onkeydown = (event) => {
  if (!(event.ctrlKey || event.metaKey) || !/^[zy]$/i.test(event.key)) return;
  event.preventDefault();
  navigateHistory(event.shiftKey || /y/i.test(event.key) ? "redo" : "undo");
};
getElement("copy").onclick = () =>
  navigator.clipboard
    .writeText(code)
    .then(
      () => "Copied.",
      () => "The browser would not copy. Select the code instead.",
    )
    .then((status) => {
      getElement("copy-status").textContent = status;
    });
addPointerListeners(canvas, editor);
addKeyListeners(canvas, editor);
if (state.points) showScene();
else loadPreset(getElement("preset").value);
new ResizeObserver(showScene).observe(canvas.svg);
