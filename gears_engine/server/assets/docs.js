// The page at /docs: the server's OpenAPI description, laid out to be read.

const nameIn = reference => reference.split("/").at(-1);

function typeOf(schema) {
  if (schema.$ref) return nameIn(schema.$ref);
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" or ");
  if (schema.enum) return schema.enum.join(", ");
  if (schema.items) return `a list of ${typeOf(schema.items)}`;
  return schema.const ?? [schema.type ?? "any"].flat().join(" or ");
}

/** Each field is a name, a schema and a description. */
function fieldList(fields) {
  const row = ([name, schema, description]) =>
    el("div", el("dt", name), el("dd.muted", typeOf(schema)), el("dd", description));
  return fields.length > 0 && el("dl", fields.map(row));
}

const fieldsOf = schema => Object.entries(schema?.properties ?? {}).map(([name, each]) => [name, each, each.description]);

function operationCard(method, path, operation) {
  const parameters = (operation.parameters ?? []).filter(each => each.in !== "path");
  const bodies = operation.requestBody?.content ?? {};
  const body = fieldsOf(bodies["application/json"]?.schema);
  const reply = operation.responses[200].content?.["application/json"]?.schema;
  return el("section.card.operation",
    el("h2", `${method.toUpperCase()} ${path}`),
    el("p", operation.description, reply?.$ref && ` Its reply is a ${typeOf(reply)}.`),
    fieldList(parameters.map(each => [each.name, each.schema, `In the ${each.in}: ${each.description}`])),
    body.length > 0 && folded(`Fields, as ${Object.keys(bodies).join(" or ")}`, () => fieldList(body), true));
}

async function showDescription() {
  const description = await (await fetch("openapi.json")).json();
  for (const [path, operations] of Object.entries(description.paths)) {
    for (const [method, operation] of Object.entries(operations)) $("main").append(operationCard(method, path, operation));
  }
  for (const [name, schema] of Object.entries(description.components.schemas)) {
    $("main").append(el("section.card.operation", folded(name, () => fieldList(fieldsOf(schema)), name === "Video")));
  }
}

showDescription();
