"""One module for each other tool whose result files abreast reads."""
