class PromptExecutor:
    def execute(self, prompt):
        return prompt()
