// The pack's templates: their order in the browser, and the size of their notes' text.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const FIRST = "demo_scaleweaver";
// The host's 10 px cannot be read once a whole workflow is in view.
const NOTE_STYLE = "--comfy-textarea-font-size: 16px;";

// The host lists templates in the file system's order.
const listed = api.getWorkflowTemplates;
api.getWorkflowTemplates = async function (...args) {
  const packs = await listed.apply(this, args);
  const own = Object.values(packs).find((names) => names.includes(FIRST));
  own?.sort((a, b) => (b === FIRST) - (a === FIRST) || a.localeCompare(b));
  return packs;
};

const style = document.head.appendChild(document.createElement("style"));

app.registerExtension({
  name: "PonderWeaver.templates",
  afterConfigureGraph() {
    const notes = app.graph.nodes.filter((node) => node.properties?.ponderweaver_note);
    // The classic renderer shows the widget's own element, and Nodes 2.0 makes another.
    for (const note of notes) note.widgets[0].element.style.cssText += NOTE_STYLE;
    const rule = (note) => `[data-node-id="${CSS.escape(note.id)}"] { ${NOTE_STYLE} }`;
    style.textContent = notes.map(rule).join("\n");
  },
});
