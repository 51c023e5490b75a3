// Describes elements, and changes the page to match a description.
//
// An element that is still wanted stays in the page, and text that is the same is not touched. So a
// selection, a focus and a tooltip all survive an update. Text only ever enters as text nodes.

const SVG_TAGS = new Set(["svg", "path", "rect", "line", "title"]);

// Children may be nested in arrays, and those that are `null` or `false` are left out.
// The attribute `key` lets an element keep its identity when others come and go before it.
export function element(tag, attributes, ...children) {
  const kept = children.flat(Infinity).filter((child) => child !== null && child !== false);
  return { tag, attributes, children: kept };
}

const identities = new WeakMap();

function identityOf(child) {
  if (typeof child === "string") return "text";
  return `${child.tag} ${child.attributes.key ?? child.attributes.id ?? ""}`;
}

function create(child) {
  if (typeof child === "string") return document.createTextNode(child);
  if (!SVG_TAGS.has(child.tag)) return document.createElement(child.tag);
  return document.createElementNS("http://www.w3.org/2000/svg", child.tag);
}

function update(node, child) {
  if (typeof child === "string") {
    if (node.data !== child) node.data = child;
    return;
  }
  const { key, onclick, ...attributes } = child.attributes;
  node.onclick = onclick ?? null;
  for (const name of node.getAttributeNames()) {
    if (!(name in attributes)) node.removeAttribute(name);
  }
  for (const [name, value] of Object.entries(attributes)) {
    if (node.getAttribute(name) !== String(value)) node.setAttribute(name, value);
  }
  updateChildren(node, child.children);
}

export function updateChildren(parent, children) {
  const unused = new Map();
  for (const node of parent.childNodes) {
    const identity = identities.get(node);
    if (!unused.has(identity)) unused.set(identity, []);
    unused.get(identity).push(node);
  }
  const nodes = children.map((child) => unused.get(identityOf(child))?.shift() ?? create(child));
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  nodes.forEach((node, at) => {
    identities.set(node, identityOf(children[at]));
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    update(node, children[at]);
  });
}
