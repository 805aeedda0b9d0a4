// Renders openapi.json. FastAPI's built-in viewers would load their scripts from a CDN.

import { createElement } from "./dom.js";

const LIMIT_TEMPLATES = { minimum: "from #", maximum: "up to #", maxItems: "at most # items", maxLength: "at most # characters" };
const { info, paths, components } = await (await fetch("openapi.json")).json();

/** Returns the strings and links that describe the type of `schema`. */
function renderType(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    return [createElement("a", { href: `#${name}` }, name)];
  }
  if (schema.anyOf) {
    const variants = schema.anyOf.filter((variant) => variant.type !== "null");
    return variants.flatMap((variant) => [" or ", ...renderType(variant)]).slice(1);
  }
  const limits = Object.entries(LIMIT_TEMPLATES)
    .filter(([key]) => key in schema)
    .map(([key, template]) => `, ${template.replace("#", schema[key])}`);
  if (schema.items) return ["list of ", ...renderType(schema.items), ...limits];
  if (schema.contentMediaType || schema.format === "binary") return ["file"];
  const values = schema.enum ?? (schema.const && [schema.const]);
  return [values?.map((value) => `"${value}"`).join(" or ") ?? schema.type ?? "object", ...limits];
}

function renderBodies(label, content = {}) {
  return Object.entries(content).map(([mediaType, { schema }]) =>
    createElement("p", {}, `${label} `, createElement("code", {}, mediaType), ": ", ...renderType(schema)));
}

function renderEndpoint(path, method, { summary, description = "", requestBody, responses }) {
  return createElement("section", {},
    createElement("h3", {}, createElement("code", {}, `${method.toUpperCase()} ${path}`)),
    createElement("p", {}, `${summary}. ${description}`),
    ...renderBodies("Request:", requestBody?.content),
    ...renderBodies("Response:", responses[200].content));
}

function renderSchema([name, { properties, required = [] }]) {
  const rows = Object.entries(properties).flatMap(([field, schema]) => [
    createElement("dt", {}, createElement("code", {}, field), required.includes(field) ? " (required)" : ""),
    createElement("dd", {}, createElement("i", {}, ...renderType(schema)), ". ", schema.description ?? ""),
  ]);
  return createElement("section", { id: name }, createElement("h3", {}, name), createElement("dl", {}, ...rows));
}

document.querySelector("main").append(
  createElement("p", {}, info.description),
  createElement("h2", {}, "Endpoints"),
  ...Object.entries(paths).flatMap(([path, operations]) =>
    Object.entries(operations).map(([method, operation]) => renderEndpoint(path, method, operation))),
  createElement("h2", {}, "Objects"),
  ...Object.entries(components.schemas).map(renderSchema),
);
