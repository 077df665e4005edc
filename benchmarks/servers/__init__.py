"""`timelane serve` over HTTP: beside other servers, under overload, and with the worst requests."""
