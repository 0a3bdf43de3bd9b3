"""`oc.explain`: what the compiler made of a rule, as text, JSON and a page."""
