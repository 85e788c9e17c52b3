// The page's state, with its undo and redo stacks. All three persist across a reload of the tab.

const MAX_UNDO_STEPS = 50;

export class History {
  constructor(storageKey) {
    const saved = JSON.parse(sessionStorage.getItem(storageKey));
    Object.assign(this, saved ?? { state: null, undoStack: [], redoStack: [] });
    const save = () => sessionStorage.setItem(storageKey, JSON.stringify(this));
    addEventListener("pagehide", save);
    document.addEventListener("visibilitychange", save); // a phone may discard a hidden tab
  }

  // Call this before each change.
  saveSnapshot() {
    this.undoStack = [...this.undoStack.slice(1 - MAX_UNDO_STEPS), structuredClone(this.state)];
    this.redoStack = [];
  }

  undo() {
    this.restoreSnapshot(this.undoStack, this.redoStack);
  }
  redo() {
    this.restoreSnapshot(this.redoStack, this.undoStack);
  }

  restoreSnapshot(source, destination) {
    if (!source.length) return;
    destination.push(structuredClone(this.state));
    Object.assign(this.state, source.pop());
  }
}
