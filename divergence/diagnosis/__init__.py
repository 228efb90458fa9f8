"""From the passes of two sides to findings and a verdict. Nothing here knows a framework."""
