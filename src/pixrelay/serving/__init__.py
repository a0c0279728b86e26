"""The data plane, admission, and the kinds of Servable. Both services share all of it."""
