"""The types, models and abstract backends that each domain's simulator and real backends share."""
