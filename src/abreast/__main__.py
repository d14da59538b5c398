from abreast.cli.app import main

main()
