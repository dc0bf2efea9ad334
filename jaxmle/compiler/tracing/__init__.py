"""Trace functions to jaxprs, and analyze and rewrite those jaxprs."""
