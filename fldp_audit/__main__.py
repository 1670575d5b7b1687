from fldp_audit.cli import main

main(prog_name="fldp-audit")
