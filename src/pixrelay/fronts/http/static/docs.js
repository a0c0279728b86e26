// Only a caller with the API key is told the models, so the document is read again with the key.
let key = "";

const reloading = (keyOf) => (action, system) => (payload) => {
  key = keyOf(payload);
  const result = action(payload);
  system.specActions.download();
  return result;
};

const wrapActions = {
  authorize: reloading((schemes) => schemes.key.value),
  logout: reloading(() => ""),
};

SwaggerUIBundle({
  dom_id: "#docs",
  url: new URL("openapi.json", location.origin + location.pathname).href,
  validatorUrl: null, // or it would send the document's address to a public validator
  tryItOutEnabled: true,
  plugins: [() => ({ statePlugins: { auth: { wrapActions } } })],
  requestInterceptor(request) {
    if (request.loadSpec && key) request.headers["X-API-Key"] = key;
    return request;
  },
});
