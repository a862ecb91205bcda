from etkit.cli.main import main

main()
