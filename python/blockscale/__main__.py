from blockscale.cli import app

app(prog_name="blockscale")
