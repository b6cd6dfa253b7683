// Builds elements. Strings only ever become text nodes, so a name cannot be markup.

export const byId = (id) => document.getElementById(id);

// `tag` may have classes, as in "p.hint". Children that are null, false or "" are left out.
export function element(tag, ...children) {
  const [name, ...classes] = tag.split(".").filter(Boolean);
  const made = document.createElement(name);
  if (classes.length > 0) made.className = classes.join(" ");
  made.append(...children.flat().filter(Boolean));
  return made;
}

export function withAttributes(made, attributes) {
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

// A user's name, which must not turn the direction of the text around it.
export const named = (name) => element("bdi", name);

export const badge = (tone, text) => element(`span.badge.${tone}`, text);

// Changes only what differs, so that focus, selection and scrolling survive an update.
export function show(parent, ...children) {
  const wanted = [...element("div", ...children).childNodes];
  wanted.forEach((node, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.cloneNode().isEqualNode(node.cloneNode())) show(old, ...node.childNodes);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export function showOptions(select, entries) {
  show(select, entries.map(([value, text]) => withAttributes(element("option", text), { value })));
}

// The first cell of each row heads it.
export function table(label, columns, rows) {
  const head = (scope, cell) => withAttributes(element("th", cell), { scope });
  const data = (cell, i) => withAttributes(element("td", cell), { "data-label": columns[i + 1] });
  const whole = element(
    "table",
    element("thead", element("tr", columns.map((column) => head("col", column)))),
    element("tbody", rows.map(([first, ...rest]) => element("tr", head("row", first), rest.map(data)))),
  );
  return withAttributes(element("div.scroll", whole), { role: "group", "aria-label": label, tabindex: 0 });
}
