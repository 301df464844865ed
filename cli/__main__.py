from olmo_hybrid.cli.main import main

main()
