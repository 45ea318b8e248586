"use strict";
// Every string becomes a text node or an attribute's value. Nothing is ever parsed as markup.
const SVG_TAGS = new Set(["svg", "path", "line", "rect", "circle", "text"]);

function make(tag, options = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [key, value] of Object.entries(options)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (key === "tip") withTip(node, () => value);
    else node.setAttribute(key, value);
  }
  for (const child of children.flat(3)) if (child || child === 0) node.append(child);
  return node;
}

function withTip(node, textAt) {
  const tip = document.getElementById("tip");
  node.addEventListener("pointermove", event => {
    tip.textContent = textAt(event);
    tip.hidden = false;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
  });
  node.addEventListener("pointerleave", () => (tip.hidden = true));
  return node;
}

function number(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return value.toExponential(1);
  return (size >= 1000 ? Math.round(value) : Number(value.toPrecision(3))).toLocaleString("en", { maximumFractionDigits: 6 });
}

function duration(seconds) {
  return seconds < 120 ? `${number(seconds)} s` : seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

const colour = index => `var(--c${index % 6})`;
const dot = paint => make("span", { class: "dot", style: `background:${paint}` });
const toggle = (label, isOn, onclick) => make("button", { "aria-pressed": isOn, onclick }, label);
const legend = entries => make("div", { class: "row quiet" }, entries.map(([paint, text]) => make("span", {}, dot(paint), text)));
