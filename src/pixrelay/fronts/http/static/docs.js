// Only a caller with the API key is told the models, so the document is read again with the key.
let key = "";

function read(system, newKey) {
  key = newKey;
  system.specActions.download();
}

const authorize = (action, system) => async (schemes) => {
  const given = String.fromCharCode(...new TextEncoder().encode(schemes.key.value.trim()));
  const reply = await fetch("v1/models", { headers: { "X-API-Key": given } }).catch(() => null);
  system.errActions.clear({ authId: "key" });
  if (reply?.status === 401) {
    const message = "That is not this server's API key.";
    return system.errActions.newAuthErr({ authId: "key", source: "", level: "error", message });
  }
  action(schemes);
  read(system, given);
};

const logout = (action, system) => (names) => {
  action(names);
  read(system, "");
};

// Swagger UI would keep an upload's empty body as if the user had typed it.
const setRequestContentType = (action, system) => (choice) => {
  const [path, method] = choice.pathMethod;
  const before = system.oas3Selectors.requestContentType(path, method);
  action(choice);
  if (!before || before === choice.value) return;
  const content = ["paths", path, method, "requestBody", "content", choice.value];
  const example = system.specSelectors.specJson().getIn([...content, "examples"])?.first().get("value");
  if (!example) return;
  const value = JSON.stringify(example, null, 2);
  setTimeout(() => system.oas3Actions.setRequestBodyValue({ value, pathMethod: choice.pathMethod }));
};

SwaggerUIBundle({
  dom_id: "#docs",
  url: new URL(`openapi.json${location.search}`, location.origin + location.pathname).href,
  validatorUrl: null, // or it would send the document's address to a public validator
  tryItOutEnabled: true,
  syntaxHighlight: false, // it takes minutes over a tensor
  plugins: [
    () => ({
      statePlugins: {
        auth: { wrapActions: { authorize, logout } },
        oas3: { wrapActions: { setRequestContentType } },
      },
    }),
  ],
  requestInterceptor(request) {
    if (request.loadSpec && key) request.headers["X-API-Key"] = key;
    return request;
  },
});
