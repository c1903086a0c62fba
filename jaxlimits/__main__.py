from jaxlimits.cli.main import main

main()
