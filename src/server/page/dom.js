// Builds and updates elements. Names come from users, so they only ever become text nodes and attributes.

const $ = (selector) => document.querySelector(selector);

function fill(element, attributes, children) {
  Object.entries(attributes).forEach(([name, value]) => value === false || element.setAttribute(name, value));
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// A child that is empty, null or false is left out.
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const span = (kind, ...children) => html("span", { class: kind }, children);

// Changes only what differs, so that a selection, the focus and a click survive a redraw.
function updateChildren(parent, wanted) {
  wanted.forEach((node, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else update(old, node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(old, node) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  old.getAttributeNames().forEach((name) => node.hasAttribute(name) || old.removeAttribute(name));
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  [old.onclick, old.onmousemove] = [node.onclick, node.onmousemove];
  updateChildren(old, [...node.childNodes]);
}
