// Hides the widgets that do not apply, by the `shown_if` that nodes/schema.py gives them.
// They keep their names, places and values, so saved workflows and API prompts do not change.
import { app } from "../../scripts/app.js";

const TITLE_MARGIN = 70;

const widgetNamed = (node, name) => node.widgets.find((widget) => widget.name === name);
const isLinked = (node, name) => node.inputs.some((x) => x.name === name && x.link != null);

function isShown(node, widget, options) {
  return Object.entries(options.shown_if).every(([name, state]) => {
    const value = widgetNamed(node, name)?.value;
    // What a link brings to a widget is not known before the run.
    if (isLinked(node, name) && value !== undefined) return true;
    if (Array.isArray(state)) return state.includes(value);
    // The run warns of an unused value, so it must stay in reach.
    if (widget.value !== (options.default ?? options.options?.[0])) return true;
    return state === (isLinked(node, name) || Boolean(value?.trim()));
  });
}

function update(node, rules, resize) {
  const before = node.computeSize()[1];
  for (const [name, options] of rules) {
    const widget = widgetNamed(node, name);
    const hidden = !isLinked(node, name) && !isShown(node, widget, options);
    // The classic renderer reads the first, and Nodes 2.0 the second.
    widget.hidden = widget.options.hidden = hidden;
    // Older pages leave room for a hidden widget: its height, and 4 more.
    widget.computeSize = hidden ? () => [0, -4] : undefined;
  }
  // Nodes 2.0 watches the list, and not what is in it.
  node.widgets.push(node.widgets.pop());
  const growth = node.computeSize()[1] - before;
  if (resize && growth) node.setSize([node.size[0], node.size[1] + growth]);
  node.setDirtyCanvas(true, true);
}

// The host's own width leaves too little room beside a title, which it then cuts.
function fitTitle(node) {
  const context = document.createElement("canvas").getContext("2d");
  context.font = node.titleFontStyle;
  const width = Math.ceil(context.measureText(node.title).width) + TITLE_MARGIN;
  if (width > node.size[0]) node.setSize([width, node.size[1]]);
}

function after(object, method, action) {
  const original = object[method];
  object[method] = function (...args) {
    const result = original?.apply(this, args);
    action();
    return result;
  };
}

app.registerExtension({
  name: "PonderWeaver.widgets",
  nodeCreated(node) {
    const { category, input } = node.constructor.nodeData ?? {};
    if (!category?.startsWith("PonderWeaver/")) return;
    fitTitle(node);
    const rules = Object.entries({ ...input.required, ...input.optional })
      .map(([name, [, options]]) => [name, options])
      .filter(([, options]) => options.shown_if);
    if (!rules.length) return;

    const read = new Set(rules.flatMap(([, options]) => Object.keys(options.shown_if)));
    for (const widget of node.widgets.filter(({ name }) => read.has(name))) {
      after(widget, "callback", () => update(node, rules, true));
    }
    // A saved node comes with its size.
    after(node, "onConnectionsChange", () => update(node, rules, !app.configuringGraph));
    after(node, "onConfigure", () => update(node, rules, false));
    update(node, rules, true);
  },
});
