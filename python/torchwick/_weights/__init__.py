"""Where a model's weights come from, their block formats, and how they get onto the device."""
