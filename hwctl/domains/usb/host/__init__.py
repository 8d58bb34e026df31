"""The host-side code that all USB backends share: it schedules and performs transfers, and measures them."""
