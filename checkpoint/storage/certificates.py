from olmo_hybrid.checkpoint.storage import transport  # TEMPORARY

ADVICE = f"{transport.UNTRUSTED_CERTIFICATE} {transport.CERTIFICATE_NEXT_STEP}"
