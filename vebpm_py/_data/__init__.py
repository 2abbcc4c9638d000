"""From what users pass to compressed rows. Every input check is here."""
