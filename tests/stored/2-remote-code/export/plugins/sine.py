import zoo


@zoo.register
class SineOutput(zoo.MLP):
    def forward(self, x):
        return super().forward(x).sin()
