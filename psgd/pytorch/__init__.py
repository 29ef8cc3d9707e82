"""Everything that needs torch. Nothing imports it until a torch problem or optimizer is used."""
