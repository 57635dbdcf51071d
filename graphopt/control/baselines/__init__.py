"""The methods that a trained controller is compared with: NMPC, and imitation of it."""
