"""The entry points. Each decodes a Request, calls the data plane, and encodes its Reply."""
