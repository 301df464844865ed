"""From rules to links to a plan, and the streaming that carries it out."""
