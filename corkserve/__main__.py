from corkserve.cli import main

main(prog_name="corkserve")
