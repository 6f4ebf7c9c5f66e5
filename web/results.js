// What a run leaves on the pack's nodes: scores, messages and newly trained models.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

// The widget that the host adds for the text of nodes/host/messages.py.
const MESSAGE = "$$node-text-preview";
const SCORE_HEIGHT = 48;

const categoryOf = (node) => node?.constructor.nodeData?.category ?? "";

function ownMessage(id) {
  const node = app.graph.getNodeById(id);
  if (!categoryOf(node).startsWith("PonderWeaver/")) return undefined;
  return node.widgets?.find((widget) => widget.name === MESSAGE);
}

function addScore(node) {
  const element = document.createElement("div");
  element.className = "ponderweaver-score";
  element.style.cssText = "font: 16px sans-serif; color: var(--input-text); overflow-y: auto";
  const height = () => SCORE_HEIGHT + 12;
  const options = { serialize: false, margin: 6, getMinHeight: height, getMaxHeight: height };
  node.addDOMWidget("score", "score", element, options).serialize = false;
  node.showScore = (output) => (element.textContent = output.text?.join(", ") ?? "");
  node.onExecuted = node.showScore;
}

app.registerExtension({
  name: "PonderWeaver.results",
  nodeCreated(node) {
    if (node.comfyClass === "ConditionFidelity") addScore(node);
  },
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) {
      app.graph.getNodeById(id)?.showScore?.(output);
    }
  },
  setup() {
    // The host would keep a warning on the node after its cause has gone.
    api.addEventListener("executing", ({ detail }) => {
      const message = ownMessage(detail);
      if (message) message.value = "";
    });
    api.addEventListener("executed", ({ detail }) => {
      const node = app.graph.getNodeById(detail.node);
      if (categoryOf(node) === "PonderWeaver/training") app.refreshComboInNodes();
    });
  },
  // Older pages save a message as one more widget value, which a newer widget would then take.
  loadedGraphNode(node) {
    if (!categoryOf(node).startsWith("PonderWeaver/")) return;
    const optional = node.constructor.nodeData.input.optional ?? {};
    for (const widget of node.widgets ?? []) {
      const { default: usual } = optional[widget.name]?.[1] ?? {};
      if (typeof usual === "number" && Number.isNaN(Number(widget.value))) widget.value = usual;
    }
  },
});
