"""The program under construction, and the values that stand in for arrays."""
