"""What the operators of sites and coordinators call. Only what reads rows waits for torch."""
