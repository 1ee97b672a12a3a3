"""A plan as files: plan.json, a picture and a trace."""
