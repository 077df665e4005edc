"""`timelane serve` over HTTP: beside other servers, and under overload."""
