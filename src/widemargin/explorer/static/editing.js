// Adding, moving and deleting points, by mouse, finger and keyboard.
// `editor` has getPoints(), addPoint(position), movePoint(index, position, isFirstStep),
// erasePoint(index), isErasing() and describePoint(index).

import { getElement } from "./canvas.js";

// Distances in pixels.
const MOUSE_HIT_RADIUS = 12;
const TOUCH_HIT_RADIUS = 18;
const TAP_SLOP = 6;
const KEY_STEP = 8;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

// A mouse edits on pointerdown. A touch may start a scroll, so it edits on pointerup: a tap adds or
// erases, a swipe from a point drags that point, and any other swipe scrolls.
export function addPointerListeners(canvas, editor) {
  const { svg } = canvas;
  let press = null;
  const findNearestPoint = (event) => {
    const [x, y] = canvas.getEventPoint(event);
    const distances = editor.getPoints().map((point) => Math.hypot(point[0] - x, point[1] - y));
    const minDistance = Math.min(...distances);
    const hitRadius =
      event.pointerType === "touch" ? TOUCH_HIT_RADIUS : MOUSE_HIT_RADIUS * canvas.markerScale;
    return minDistance * canvas.scale < hitRadius ? distances.indexOf(minDistance) : -1;
  };
  const applyTool = (event) =>
    editor.isErasing()
      ? editor.erasePoint(findNearestPoint(event))
      : editor.addPoint(canvas.getEventPoint(event));
  svg.onpointerdown = (event) => {
    svg.classList.remove("keyboard-mode");
    press = null;
    if (event.button !== 0 || !event.isPrimary) return;
    const isTouch = event.pointerType === "touch";
    press = {
      event,
      isTouch,
      hasMoved: false,
      index: editor.isErasing() ? -1 : findNearestPoint(event),
    };
    if (!isTouch && press.index < 0)
      Object.assign(press, { index: applyTool(event) ?? -1, isNew: true });
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointermove = (event) => {
    if (!press) return;
    const distance = Math.hypot(event.pageX - press.event.pageX, event.pageY - press.event.pageY);
    if (!press.hasMoved && distance <= (press.isTouch ? TAP_SLOP : 1)) return;
    const isFirstStep = !press.hasMoved && !press.isNew;
    if (press.index >= 0) editor.movePoint(press.index, canvas.getEventPoint(event), isFirstStep);
    press.hasMoved = true;
  };
  svg.onpointerup = svg.onpointercancel = (event) => {
    if (press?.isTouch && !press.hasMoved && event.type === "pointerup") applyTool(event);
    press = null;
  };
  const preventScroll = (event) => press?.index >= 0 && event.preventDefault();
  svg.addEventListener("touchstart", preventScroll, { passive: false });
  svg.oncontextmenu = (event) => {
    event.preventDefault();
    if (!press?.isTouch) editor.erasePoint(findNearestPoint(event));
    press = null;
  };
}

export function addKeyListeners(canvas, editor) {
  const { svg } = canvas;
  let cursor = [0, 0],
    selected = null,
    hasMoved = false;
  const showCursor = (prefix = "") => {
    const index = editor.getPoints().indexOf(selected);
    svg.classList.add("keyboard-mode");
    canvas.positionElement(getElement("cursor"), cursor);
    getElement("announcement").textContent =
      `${prefix}${index < 0 ? "cursor" : editor.describePoint(index)}, at ${canvas.describePoint(cursor)}`;
  };
  const selectPoint = (index) => {
    [selected, hasMoved] = [editor.getPoints()[index], false];
    cursor = selected ?? cursor;
  };
  svg.onfocus = () => svg.matches(":focus-visible") && showCursor();
  svg.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { key } = event,
      pointCount = editor.getPoints().length,
      index = editor.getPoints().indexOf(selected);
    let prefix = "";
    if (key in ARROWS) {
      const step = KEY_STEP * (event.shiftKey ? 5 : 1);
      cursor = canvas.translatePoint(cursor, ...ARROWS[key].map((sign) => sign * step));
      if (index >= 0) editor.movePoint(index, cursor, !hasMoved);
      [selected, hasMoved] = [editor.getPoints()[index], true];
    } else if (/^[np]$/i.test(key)) {
      selectPoint((/n/i.test(key) ? index + 1 : Math.max(index, 0) + pointCount - 1) % pointCount);
    } else if (
      /^(Delete|Backspace)$/.test(key) ||
      (/^(Enter| )$/.test(key) && editor.isErasing())
    ) {
      editor.erasePoint(index);
      prefix = index < 0 ? "No point is selected; " : "Deleted; ";
    } else if (/^(Enter| )$/.test(key)) {
      prefix = editor.addPoint(cursor.slice(0, 2)) >= 0 ? "Added; " : "";
      selectPoint(-1);
    } else if (key === "Escape") {
      selectPoint(-1);
    } else {
      return;
    }
    event.preventDefault();
    showCursor(prefix);
  };
}
