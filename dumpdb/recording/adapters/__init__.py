"""One adapter for each framework. No other part of dumpdb imports a framework."""
