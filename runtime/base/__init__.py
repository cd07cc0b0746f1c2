"""What every other part of the runtime uses: errors, access modes, checks and safe file writes."""
