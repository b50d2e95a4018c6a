// Building the page. Strings only ever become text nodes and attribute values.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child !== false));
  return element;
}

/** `html("p.quiet", {}, "text")`. An attribute whose value is a function is a listener; a false child is left out. */
export function html(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), { class: classes.join(" ") || false, ...attributes }, children);
}

export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const note = (text) => html("p.quiet", {}, text);

export const card = (kind, title, ...children) =>
  html(`section.card.${kind}`, {}, html("header", {}, html("h3", {}, title), children.shift()), ...children);

/** A column is `[heading, class, cell of an item]`. */
export function table(columns, items) {
  const row = (cell) => html("tr", {}, columns.map(cell));
  return html(
    "table",
    {},
    html(
      "thead",
      {},
      row(([heading, kind]) => html(`th.${kind}`, {}, heading)),
    ),
    html(
      "tbody",
      {},
      items.map((item) => row(([, kind, cell]) => html(`td.${kind}`, {}, cell(item)))),
    ),
  );
}

/** Like `replaceChildren`, but changes the nodes that are there, so that focus, selection and scrolling stay. */
export function patch(parent, ...children) {
  const wanted = [...html("div", {}, ...children).childNodes];
  wanted.forEach((next, index) => {
    const node = parent.childNodes[index];
    if (!node) parent.append(next);
    else if (node.nodeName !== next.nodeName) node.replaceWith(next);
    else if (node.nodeType === Node.TEXT_NODE) node.data === next.data || (node.data = next.data);
    else if (!node.isEqualNode(next)) {
      for (const name of node.getAttributeNames()) if (!next.hasAttribute(name)) node.removeAttribute(name);
      for (const { name, value } of next.attributes) node.setAttribute(name, value);
      patch(node, ...next.childNodes);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}
