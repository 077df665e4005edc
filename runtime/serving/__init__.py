"""An ASGI application that serves models over HTTP, and the server that runs it."""
