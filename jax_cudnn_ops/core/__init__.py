"""Private. What all ops share: primitive rules, sharding, options and the custom call."""
